import Proofs.Expectation

/-! Trace estimation with random signs, one color at a time. One color is Hutchinson's estimator. -/

namespace Kenian
variable {R : Type} [OrderedField R] {n count : Nat} {A : Mat R} {color : Nat → Nat}

/-- A fair sign. -/
def signs : Law R R where
  size := 2
  chance _ := 1 / 2
  outcome k := if k = 0 then 1 else -1
  total := by simp only [sum]; grind

def trace (n : Nat) (A : Mat R) : R := ∑ i < n, A i i

/-- The probe of color `c`: the signs `z` on that color, and zero elsewhere. -/
def probe (color : Nat → Nat) (z : Vec R) (c : Nat) : Vec R :=
  fun i => if color i = c then z i else 0

/-- One sweep: the sum of `vᵀAv` over the probes of all `count` colors. -/
def sweep (n : Nat) (A : Mat R) (color : Nat → Nat) (count : Nat) (z : Vec R) : R :=
  ∑ c < count, quadratic n A (probe color z c)

/-- `2 Σ A_ij²` over ordered pairs `i ≠ j` of one color. -/
def sweepVariance (n : Nat) (A : Mat R) (color : Nat → Nat) : R :=
  2 * ∑ i < n, ∑ j < n, if i ≠ j ∧ color i = color j then A i j ^ 2 else 0

def chainColor (distance i : Nat) : Nat := i % (distance + 1)

theorem mean_signs (f : R → R) : signs.mean f = (f 1 + f (-1)) / 2 := by
  simp only [Law.mean, signs, sum]
  grind

/-- A double sum, less its last row and column, and what those add. -/
theorem sum_sum_succ (f : Mat R) : (∑ i < n + 1, ∑ j < n + 1, f i j)
    = (∑ i < n, ∑ j < n, f i j) + (∑ i < n, (f i n + f n i)) + f n n := by
  simp only [sum, sum_add]
  grind

theorem quadratic_put (A : Mat R) (z : Vec R) (s : R) : quadratic (n + 1) A (put z n s)
    = quadratic n A z + s * (∑ i < n, (A i n + A n i) * z i) + A n n * s * s := by
  rw [quadratic, sum_sum_succ, mul_sum]
  congr 1
  · congr 1
    · exact sum_congr fun _ _ => sum_congr (by grind [put])
    · exact sum_congr (by grind [put])
  · grind [put]

theorem hutchinson_unbiased (n : Nat) (A : Mat R) : signs.expect n (quadratic n A) = trace n A := by
  induction n with
  | zero => rfl
  | succ n ih =>
    rw [Law.expect, signs.expect_congr (G := fun z => quadratic n A z + A n n) fun z => by
      simp only [mean_signs, quadratic_put]; grind]
    rw [Law.expect_add, Law.expect_const, ih]
    rfl

theorem hutchinson_variance (symmetric : Symmetric n A) :
    signs.expect n (fun z => (quadratic n A z - trace n A) ^ 2)
      = 2 * ∑ i < n, ∑ j < n, if i ≠ j then A i j ^ 2 else 0 := by
  induction n with
  | zero => simp only [Law.expect, quadratic, trace, sum]; grind
  | succ n ih =>
    have last : (∑ i < n, (A i n + A n i) ^ 2) = 2 * ∑ i < n,
        ((if i ≠ n then A i n ^ 2 else 0) + if n ≠ i then A n i ^ 2 else 0) := by
      rw [mul_sum]
      exact sum_congr fun i _ => by rw [symmetric i (by omega) n (by omega)]; grind
    rw [Law.expect, signs.expect_congr (G := fun z =>
      (quadratic n A z - trace n A) ^ 2 + (∑ i < n, (A i n + A n i) * z i) ^ 2) fun z => by
        simp only [mean_signs, quadratic_put, trace, sum]; clear ih last; grind]
    rw [Law.expect_add, ih fun i _ j _ => symmetric i (by omega) j (by omega),
      signs.expect_weighted_sq n _ fun s => s, sum_sum_succ, last]
    simp only [mean_signs]
    clear ih last
    grind

/-- The entries of `A` that join two indices of one color. -/
def sameColor (A : Mat R) (color : Nat → Nat) : Mat R :=
  fun i j => if color i = color j then A i j else 0

theorem sweep_eq (colored : ∀ i < n, color i < count) (z : Vec R) :
    sweep n A color count z = quadratic n (sameColor A color) z := by
  simp only [sweep, quadratic]
  rw [sum_comm]
  refine sum_congr fun i hi => ?_
  rw [sum_comm]
  refine sum_congr fun j _ => ?_
  rw [sum_single (colored i hi)] <;> grind [probe, sameColor]

theorem trace_sameColor : trace n (sameColor A color) = trace n A :=
  sum_congr fun _ _ => if_pos rfl

/-- A sweep is unbiased, for any square matrix and any coloring. -/
theorem sweep_unbiased (colored : ∀ i < n, color i < count) :
    signs.expect n (sweep n A color count) = trace n A := by
  rw [signs.expect_congr (sweep_eq colored), hutchinson_unbiased, trace_sameColor]

/-- For a symmetric matrix, a sweep's variance is `sweepVariance`. -/
theorem sweep_variance (colored : ∀ i < n, color i < count) (symmetric : Symmetric n A) :
    signs.expect n (fun z => (sweep n A color count z - trace n A) ^ 2)
      = sweepVariance n A color := by
  simp only [sweep_eq colored]
  rw [← trace_sameColor (color := color), sweepVariance,
    hutchinson_variance fun i hi j hj => by simp only [sameColor, symmetric i hi j hj, eq_comm]]
  congr 1
  exact sum_congr fun _ _ => sum_congr (by grind [sameColor])

/-- If the entries within each color vanish, every draw of signs gives the trace. -/
theorem sweep_exact {z : Vec R} (colored : ∀ i < n, color i < count)
    (vanish : ∀ i < n, ∀ j < n, i ≠ j → color i = color j → A i j = 0)
    (isSign : ∀ i < n, z i = 1 ∨ z i = -1) : sweep n A color count z = trace n A := by
  rw [sweep_eq colored]
  refine sum_congr fun i hi => ?_
  rw [sum_single hi] <;> grind [sameColor]

/-- `i mod (d + 1)` gives different colors to vertices of a chain within distance `d`. -/
theorem chainColor_differs {d i j : Nat} (less : i < j) (near : j - i ≤ d) :
    chainColor d i ≠ chainColor d j := fun same => by
  have := Nat.sub_mod_eq_zero_of_mod_eq same.symm
  rw [Nat.mod_eq_of_lt (by omega)] at this
  omega

/-- So `d + 1` products give the exact trace of a matrix of bandwidth `d`. -/
theorem sweep_exact_on_band {d : Nat} {z : Vec R}
    (band : ∀ i < n, ∀ j < n, i + d < j ∨ j + d < i → A i j = 0)
    (isSign : ∀ i < n, z i = 1 ∨ z i = -1) : sweep n A (chainColor d) (d + 1) z = trace n A := by
  refine sweep_exact (fun i _ => Nat.mod_lt i (by omega)) (fun i hi j hj _ _ => ?_) isSign
  have := @chainColor_differs d i j
  have := @chainColor_differs d j i
  exact band i hi j hj (by omega)

end Kenian
