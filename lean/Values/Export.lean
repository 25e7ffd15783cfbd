import Lean.Data.Json.Printer
import Lean.Data.Json.FromToJson.Basic
import Values.Cases

/-! The proofs' own definitions, evaluated on the cases. A rational is written as `"p/q"`. -/

namespace Kenian.Values
open Lean (Json ToJson toJson)

instance : ToJson Rat := ⟨fun x => toString x⟩

instance : ToJson (Jet Rat) := ⟨fun a => toJson [a.value, a.first, a.second]⟩

def list {α : Type} [ToJson α] (n : Nat) (f : Nat → α) : Json := toJson ((List.range n).map f)

def program {n : Nat} : Polynomial Rat n → Json
  | .const c => toJson c
  | .var i => toJson i.val
  | .add p q => Json.mkObj [("add", .arr #[program p, program q])]
  | .mul p q => Json.mkObj [("mul", .arr #[program p, program q])]

abbrev Row := List (String × Json)

def updateRows : List Row := updates.map fun (name, u) =>
  let root := u.root
  [("name", name), ("cap", toJson u.cap), ("lr", list u.size u.lr),
    ("momentum", list u.size u.momentum), ("denominator", list u.size u.denominator),
    ("slice_average", list u.size u.sliceAverage), ("scale", toJson (u.scale root)),
    ("step", list u.size (u.step root 1))]

def chainRows : List Row := chains.map fun (size, distance) =>
  [("name", s!"{size} at distance {distance}"), ("distance", distance),
    ("colors", list size (chainColor distance))]

/-- In `by_signs`, entry `k` has the sign -1 wherever `k` has a bit set. -/
def sweepRows : List Row := sweeps.map fun (name, A, color) =>
  [("name", name), ("matrix", list 6 fun i => list 6 (A i)), ("colors", list 6 color),
    ("trace", toJson (trace 6 A)), ("variance", toJson (sweepVariance 6 A color)),
    ("by_signs", list 64 fun k => sweep 6 A color 6 fun i => if k.testBit i then -1 else 1)]

def jetRows : List Row := jetPairs.map fun (a, b) =>
  let x := a.value
  [("name", s!"{x} and {b.value}"), ("a", toJson a), ("b", toJson b), ("sum", toJson (a.plus b)),
    ("product", toJson (a.times b)), ("cube", toJson (a.compose (x ^ 3) (3 * x ^ 2) (6 * x)))]

def polynomialRows : List Row := polynomials.map fun (name, p) =>
  [("name", name), ("program", program p), ("point", list 3 point), ("direction", list 3 direction),
    ("curvature", toJson (2 * (p.jet point direction).second)),
    ("slice", list 3 (slice 3 (p.third point) direction direction))]

def shardRows : List Row := shardings.map fun (name, batches) =>
  [("name", name), ("weights", toJson (batches.map (·.map (·.weight)))),
    ("values", toJson (batches.map (·.map (·.value)))),
    ("mean", toJson (Batch.mean batches.flatten))]

def averageRows : List Row := betas.map fun β =>
  [("name", s!"beta {β}"), ("beta", toJson β), ("slices", list 4 fun t => list 2 (slices t)),
    ("average", list 2 (average β slices 4)), ("noise_share", toJson (noiseShare β 4))]

/-- One case a line, so that a change shows as a short difference. -/
def document : String :=
  let table := fun (title, rows) =>
    let lines := rows.map fun row => (Json.mkObj row).compress
    s!"\"{title}\": [\n" ++ ",\n".intercalate lines ++ "\n]"
  "{\n" ++ ",\n".intercalate (List.map (α := String × List Row) table [
    ("updates", updateRows), ("chains", chainRows), ("sweeps", sweepRows), ("jets", jetRows),
    ("polynomials", polynomialRows), ("shards", shardRows), ("averages", averageRows)]) ++ "\n}\n"

end Kenian.Values
