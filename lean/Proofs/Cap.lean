import Proofs.Sum

/-!
The capped step, as the kernels compute it:

    Δ0 = -lr · m̂ / D      Δ = Δ0 - gate · s · κ̂ / D      s = min(½|Δ0|₂², cap · root)

`root` stands for `sqrt(|Δ0|_D² / |κ̂/D|_D²)`. An ordered field need not have square roots, so it is
an argument, and each theorem says what it needs of it.
-/

namespace Kenian

/-- What a step reads once the moments are updated. Each coordinate has its group's rate. -/
structure Update (R : Type) where
  size : Nat
  lr : Vec R
  momentum : Vec R
  denominator : Vec R
  sliceAverage : Vec R
  cap : R

namespace Update
variable {R : Type} [OrderedField R] (u : Update R)

/-- `|x|_D²`. -/
def normSq (x : Vec R) : R := ∑ i < u.size, x i ^ 2 * u.denominator i

/-- AdamW's step `Δ0`. -/
def base : Vec R := fun i => -u.lr i * u.momentum i / u.denominator i

/-- `κ̂ / D`, except in a group whose rate is zero. -/
def correction : Vec R := fun i => if u.lr i ≤ 0 then 0 else u.sliceAverage i / u.denominator i

/-- The scale without a cap, `½|Δ0|₂²`. -/
def freeScale : R := dot u.size u.base u.base / 2

/-- The number whose square root the kernels take. -/
def ratio : R := u.normSq u.base / u.normSq u.correction

/-- The scale `s`. Where floating point divides by zero, the root is infinite and never binds. -/
def scale (root : R) : R :=
  if u.cap ≤ 0 then 0
  else if u.normSq u.correction ≤ 0 then u.freeScale
  else min u.freeScale (u.cap * root)

/-- The step `Δ`. The published rule has `gate = 1`. -/
def step (root gate : R) : Vec R := fun i => u.base i - gate * u.scale root * u.correction i

/-- `|Δ - Δ0|_D²`. -/
def deviationSq (root gate : R) : R := u.normSq fun i => u.step root gate i - u.base i

/-- `D` is positive, as `eps > 0` makes it, and the cap is not negative. -/
def Valid : Prop := (∀ i < u.size, 0 < u.denominator i) ∧ 0 ≤ u.cap

/-- `root` is the square root of `ratio`, or anything from zero up to it. -/
def IsRootAtMost (root : R) : Prop := 0 ≤ root ∧ root ^ 2 ≤ u.ratio

variable {u} {root gate : R}

theorem normSq_nonneg (valid : u.Valid) (x : Vec R) : 0 ≤ u.normSq x :=
  sum_nonneg fun i hi => mul_nonneg (sq_nonneg _) (Std.le_of_lt (valid.1 i hi))

theorem scale_nonneg (hroot : 0 ≤ root) : 0 ≤ u.scale root := by
  have : 0 ≤ dot u.size u.base u.base := sum_nonneg fun i _ => by
    have := sq_nonneg (u.base i); grind
  have := mul_nonneg (a := u.cap) (b := root)
  grind [scale, freeScale, min]

theorem deviationSq_eq :
    u.deviationSq root gate = (gate * u.scale root) ^ 2 * u.normSq u.correction := by
  simp only [deviationSq, normSq, step, mul_sum]
  exact sum_congr (by grind)

/-- A root that is too large by the factor `slack` loosens the cap by no more than that factor. -/
theorem cap_holds_up_to {slack : R} (valid : u.Valid) (hgate : 0 ≤ gate ∧ gate ≤ 1)
    (hroot : 0 ≤ root) (near : root ^ 2 ≤ slack ^ 2 * u.ratio) :
    u.deviationSq root gate ≤ (slack * u.cap) ^ 2 * u.normSq u.base := by
  have hC := normSq_nonneg valid u.correction
  rw [deviationSq_eq]
  by_cases zero : u.normSq u.correction = 0
  · rw [zero, Lean.Grind.Semiring.mul_zero]
    exact mul_nonneg (sq_nonneg _) (normSq_nonneg valid _)
  have hs := scale_nonneg (u := u) hroot
  have gated : gate * u.scale root ≤ u.cap * root := by
    have := mul_le_mul_left hgate.2 hs
    have := mul_nonneg valid.2 hroot
    have : u.scale root ≤ u.cap * root := by grind [scale, min]
    grind
  have cancel : u.ratio * u.normSq u.correction = u.normSq u.base :=
    Lean.Grind.Field.div_mul_cancel zero
  have := mul_le_mul_left (sq_le_sq (mul_nonneg hgate.1 hs) gated) hC
  have := mul_le_mul_left near (mul_nonneg (sq_nonneg u.cap) hC)
  rw [← cancel]
  clear cancel
  grind

/-- `|Δ - Δ0|_D² ≤ cap² · |Δ0|_D²`, after any gate in `[0, 1]`. -/
theorem cap_holds (valid : u.Valid) (hgate : 0 ≤ gate ∧ gate ≤ 1) (hroot : u.IsRootAtMost root) :
    u.deviationSq root gate ≤ u.cap ^ 2 * u.normSq u.base := by
  have := cap_holds_up_to (slack := 1) valid hgate hroot.1 (by have := hroot.2; grind)
  grind

/-- `|Δ - Δ0|_D ≤ cap · |Δ0|_D`, wherever the two norms exist, as they do in the reals. -/
theorem cap_holds_for_norms {deviation length : R} (valid : u.Valid) (hgate : 0 ≤ gate ∧ gate ≤ 1)
    (hroot : u.IsRootAtMost root) (hdeviation : deviation ^ 2 = u.deviationSq root gate)
    (hlength : 0 ≤ length ∧ length ^ 2 = u.normSq u.base) : deviation ≤ u.cap * length := by
  have := cap_holds valid hgate hroot
  rw [← hdeviation, ← hlength.2] at this
  exact le_of_sq_le_sq (mul_nonneg valid.2 hlength.1) (by grind)

/-- With the exact root, no larger scale up to `½|Δ0|₂²` keeps within the cap. -/
theorem scale_is_largest {s : R} (hcap : 0 < u.cap) (hroot : 0 ≤ root ∧ root ^ 2 = u.ratio)
    (free : s ≤ u.freeScale)
    (capped : s ^ 2 * u.normSq u.correction ≤ u.cap ^ 2 * u.normSq u.base) : s ≤ u.scale root := by
  have (hC : 0 < u.normSq u.correction) : s ≤ u.cap * root := by
    have cancel : u.ratio * u.normSq u.correction = u.normSq u.base :=
      Lean.Grind.Field.div_mul_cancel (by grind)
    rw [← cancel, ← hroot.2] at capped
    exact le_of_sq_le_sq (mul_nonneg (Std.le_of_lt hcap) hroot.1)
      (le_of_mul_le_mul_left (by clear cancel hroot; grind) hC)
  unfold scale min
  grind

/-- `Σ lr_i m̂_i Δ_i ≤ -(1 - cap) |Δ0|_D²`: the step keeps that share of AdamW's descent. -/
theorem descent_bound (valid : u.Valid) (hgate : 0 ≤ gate ∧ gate ≤ 1)
    (hroot : u.IsRootAtMost root) :
    (∑ i < u.size, u.lr i * u.momentum i * u.step root gate i)
      ≤ -(1 - u.cap) * u.normSq u.base := by
  have momentum : ∀ i < u.size, u.lr i * u.momentum i = -(u.base i * u.denominator i) := by
    intro i hi
    rw [base, Lean.Grind.Field.div_mul_cancel (by have := valid.1 i hi; grind)]
    grind
  rw [sum_congr fun i hi => by rw [momentum i hi]]
  clear momentum
  by_cases off : u.cap = 0
  · have : u.scale root = 0 := by grind [scale]
    simp only [normSq, mul_sum, step, this, off]
    clear this off
    exact sum_le_sum (by grind)
  -- Expand `0 ≤ |cap · Δ0 + (Δ - Δ0)|_D²`, and bound its last term by the cap.
  have expand : u.normSq (fun i => u.cap * u.base i + (u.step root gate i - u.base i))
      = (u.cap ^ 2 - 2 * u.cap) * u.normSq u.base + u.deviationSq root gate
        + -2 * u.cap * ∑ i < u.size, -(u.base i * u.denominator i) * u.step root gate i := by
    simp only [normSq, deviationSq, mul_sum, ← sum_add]
    exact sum_congr (by grind)
  have nonneg := expand ▸ normSq_nonneg valid _
  have := cap_holds valid hgate hroot
  have := valid.2
  clear expand
  exact le_of_mul_le_mul_left (c := u.cap) (by grind) (by grind)

/-- With one positive rate and a cap below 1, the step descends along a momentum that is not 0. -/
theorem descends {rate : R} (valid : u.Valid) (hgate : 0 ≤ gate ∧ gate ≤ 1)
    (hroot : u.IsRootAtMost root) (hcap : u.cap < 1) (hrate : 0 < rate)
    (shared : ∀ i < u.size, u.lr i = rate) (moving : ∃ i < u.size, u.momentum i ≠ 0) :
    dot u.size u.momentum (u.step root gate) < 0 := by
  obtain ⟨k, hk, moving⟩ := moving
  have hD := valid.1 k hk
  have : u.base k ≠ 0 := by
    have : u.lr k ≠ 0 := by grind
    have : u.denominator k ≠ 0 := by grind
    unfold base; grind
  have positive : 0 < u.normSq u.base := Std.lt_of_lt_of_le
    (mul_pos (Lean.Grind.OrderedRing.sq_pos this) hD)
    (le_sum (f := fun i => u.base i ^ 2 * u.denominator i) hk
      fun i hi => mul_nonneg (sq_nonneg _) (Std.le_of_lt (valid.1 i hi)))
  have bound := descent_bound valid hgate hroot
  rw [sum_congr (g := fun i => rate * (u.momentum i * u.step root gate i)) (by grind),
    ← mul_sum, ← dot] at bound
  have := mul_pos (a := 1 - u.cap) (by grind) positive
  have := mul_nonneg (a := rate) (b := dot u.size u.momentum (u.step root gate))
  grind

end Update

variable {R : Type} [OrderedField R]

/-- A square root from below, one binary digit at a time; the first digit is worth `place`. -/
def rootBelow (x : R) : (digits : Nat) → (place found : R) → R
  | 0, _, found => found
  | digits + 1, place, found =>
    rootBelow x digits (place / 2) (if (found + place) ^ 2 ≤ x then found + place else found)

theorem rootBelow_le {x place found : R} (digits : Nat) (hplace : 0 ≤ place)
    (h : 0 ≤ found ∧ found ^ 2 ≤ x) :
    0 ≤ rootBelow x digits place found ∧ rootBelow x digits place found ^ 2 ≤ x := by
  induction digits generalizing place found with
  | zero => exact h
  | succ digits ih => exact ih (by grind) (by grind)

/-- The root with which Lean evaluates a step: short by less than 2⁻⁹⁶, for roots below 2³². -/
def Update.root (u : Update R) : R := rootBelow u.ratio 128 2147483648 0

/-- So every valid update has a root that the theorems accept, in the rationals too. -/
theorem Update.root_isRootAtMost {u : Update R} (valid : u.Valid) : u.IsRootAtMost u.root := by
  have : 0 ≤ u.ratio := div_nonneg (normSq_nonneg valid _) (normSq_nonneg valid _)
  exact rootBelow_le _ (by grind) (by grind)

end Kenian
