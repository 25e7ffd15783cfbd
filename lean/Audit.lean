import Lean.Elab.Command
import Lean.Compiler.ExternAttr
import Lean.Compiler.ImplementedByAttr
import Lean.Util.CollectAxioms

/-! Checks what each declaration rests on. It takes them from the compiled modules, not a list. -/

namespace Kenian
open Lean

/-- Lean's own three. An unfinished proof, or one that trusts the compiler, needs another. -/
def standardAxioms : List Name := [``propext, ``Classical.choice, ``Quot.sound]

/-- Fails unless each declaration of `modules`, private ones too, needs only `standardAxioms`. -/
def audit (modules : List Name) : Elab.Command.CommandElabM Unit := do
  let env ← getEnv
  let mut checked : Nat := 0
  for module in modules do
    let some index := env.getModuleIdx? module | throwError "{module} is not imported"
    for name in env.header.moduleData[index.toNat]!.constNames do
      checked := checked + 1
      for used in ← collectAxioms name do
        unless standardAxioms.contains used do
          logError m!"{module}: {name} rests on the axiom {used}"
      if isExtern env name || (Compiler.getImplementedBy? env name).isSome then
        logError m!"{module}: {name} would run other code than its definition"
  logInfo m!"Audited {checked} declarations in {modules.length} modules."

end Kenian
