import Proofs.Instances

/-! The rational inputs on which Lean and the Python code are compared. -/

namespace Kenian.Values

def ordinary : Update Rat where
  size := 5
  lr _ := 1 / 10
  momentum := vec [3 / 10, -7 / 5, 1 / 50, 0, 9 / 4]
  denominator := vec [1 / 2, 2, 1 / 8, 3 / 4, 5]
  sliceAverage := vec [4, 1 / 3, -6, 5 / 2, -11]
  cap := 1 / 10

def updates : List (String × Update Rat) := [
  ("cap binds", ordinary),
  ("cap is slack", { ordinary with sliceAverage := fun i => ordinary.sliceAverage i / 100 }),
  ("rational root", Instances.update (1 / 10)),
  ("cap above one", Instances.update 3),
  ("cap of zero", { ordinary with cap := 0 }),
  ("no slice", { ordinary with sliceAverage := fun _ => 0 }),
  ("no momentum", { ordinary with momentum := fun _ => 0 }),
  ("neither", { ordinary with momentum := fun _ => 0, sliceAverage := fun _ => 0 }),
  ("several rates", { ordinary with lr := vec [1 / 10, 1 / 10, 1 / 2, 1 / 2, 1 / 100] }),
  ("a rate of zero", { ordinary with lr := vec [1 / 10, 1 / 10, 0, 0, 1 / 5] })]

/-- Sizes and distances. -/
def chains : List (Nat × Nat) := [(1, 0), (4, 0), (7, 1), (8, 2), (11, 3), (3, 5)]

def dense : Mat Rat := fun i j => ((i * j + 2 * (i + j)) % 7 : Nat) / 2 - 5 / 4

def banded (width : Nat) : Mat Rat :=
  fun i j => if i + width < j ∨ j + width < i then 0 else dense i j

/-- Matrices of size six, each with a coloring. -/
def sweeps : List (String × Mat Rat × (Nat → Nat)) := [
  ("one color", dense, chainColor 0),
  ("chain", dense, chainColor 1),
  ("uneven colors, one unused", dense, ([3, 0, 0, 3, 1, 0].getD · 0)),
  ("band wider than the distance", banded 2, chainColor 1),
  ("band within the distance", banded 2, chainColor 2)]

def jetPairs : List (Jet Rat × Jet Rat) := [
  (⟨2, 3, 5⟩, ⟨7, 11, 13⟩),
  (⟨-1 / 3, 5 / 7, 2 / 9⟩, ⟨4 / 5, -3 / 2, 1 / 6⟩),
  (⟨3 / 2, -2, 0⟩, ⟨1 / 4, 6, -5⟩),
  (⟨5, 0, 0⟩, ⟨-2, 0, 7 / 3⟩)]

open Polynomial in
def polynomials : List (String × Polynomial Rat 3) :=
  let (x, y, z) : Polynomial Rat 3 × Polynomial Rat 3 × Polynomial Rat 3 := (var 0, var 1, var 2)
  let hidden := add (mul x y) (const (-1 / 2))
  let error := add (mul z (mul hidden hidden)) (mul (const 3) x)
  [("quadratic", add (mul x y) (mul z z)), ("cubic", mul x (mul y z)),
    ("squared error of a network", mul error error)]

def point := vec [1 / 2, -4 / 3, 2]

def direction := vec [2 / 7, 3 / 7, -6 / 7]

def shardings : List (String × List (Batch Rat)) := [
  ("uneven and empty", Instances.shards.map (·.targets)),
  ("weighted, the first ignored",
    [[⟨0, 9⟩], [⟨1 / 2, -3⟩, ⟨2, 5 / 4⟩], [⟨3, 1 / 3⟩, ⟨0, 8⟩], [⟨1, 6⟩]])]

def betas : List Rat := [0, 1 / 2, 19 / 20]

def slices := mat [[1, -2], [3 / 2, 0], [-4, 1 / 3], [5, 7]]

end Kenian.Values
