import Proofs.Sum

/-! The gradient of a cubic model after a Newton step, and after Chebyshev's correction. -/

namespace Kenian
variable {R : Type} [OrderedField R] {n : Nat}

/-- The model `g·x + ½ H[x, x] + ⅙ K[x, x, x]` in `n` dimensions. -/
structure Cubic (R : Type) (n : Nat) where
  g : Vec R
  H : Mat R
  K : Nat → Mat R
  H_symmetric : Symmetric n H
  K_symmetric : ∀ i < n, ∀ j < n, ∀ k < n, K i j k = K j i k ∧ K i j k = K i k j

theorem mulVec_line (A : Mat R) (x v : Vec R) (t : R) :
    mulVec n A (line x v t) = line (mulVec n A x) (mulVec n A v) t := by
  funext i
  simp only [mulVec, line, mul_sum, ← sum_add]
  exact sum_congr (by grind)

theorem dot_line_line (x v y w : Vec R) (t s : R) :
    dot n (line x v t) (line y w s)
      = dot n x y + s * dot n x w + t * dot n v y + t * s * dot n v w := by
  simp only [dot, line, mul_sum, ← sum_add]
  exact sum_congr (by grind)

/-- A probe along the unit vector `u` is enough: `K[t u, t u, ·] = t² K[u, u, ·]`. -/
theorem slice_scale (K : Nat → Mat R) (u : Vec R) (t : R) (i : Nat) :
    slice n K (fun j => t * u j) (fun j => t * u j) i = t ^ 2 * slice n K u u i := by
  simp only [slice, mul_sum]
  exact sum_congr fun _ _ => sum_congr (by grind)

theorem abs_slice_le {K : Nat → Mat R} {x y : Vec R} {a b M : R} {i : Nat} (hi : i < n)
    (hK : (∑ j < n, ∑ k < n, abs (K i j k)) ≤ M)
    (hx : ∀ j < n, abs (x j) ≤ a) (hy : ∀ j < n, abs (y j) ≤ b) :
    abs (slice n K x y i) ≤ a * b * M := by
  have hab : 0 ≤ a * b := Std.le_trans (abs_nonneg _) (abs_mul_le (hx i hi) (hy i hi))
  refine Std.le_trans ?_ (mul_le_mul_left hK hab)
  simp only [mul_sum]
  refine abs_sum_le fun j hj => abs_sum_le fun k hk => ?_
  have := abs_mul_le (abs_mul_le (Std.le_refl (abs (K i j k))) (hx j hj)) (hy k hk)
  grind

theorem abs_mulVec_le {A : Mat R} {x : Vec R} {a M : R} {i : Nat} (hi : i < n)
    (hA : (∑ j < n, abs (A i j)) ≤ M) (hx : ∀ j < n, abs (x j) ≤ a) :
    abs (mulVec n A x i) ≤ a * M := by
  refine Std.le_trans ?_ (mul_le_mul_left hA (Std.le_trans (abs_nonneg _) (hx i hi)))
  rw [mul_sum]
  refine abs_sum_le fun j hj => ?_
  have := abs_mul_le (Std.le_refl (abs (A i j))) (hx j hj)
  grind

namespace Cubic
variable (m : Cubic R n)

def value (x : Vec R) : R :=
  dot n x m.g + 1 / 2 * dot n x (mulVec n m.H x) + 1 / 6 * dot n x (slice n m.K x x)

def gradient (x : Vec R) : Vec R := fun i => m.g i + mulVec n m.H x i + 1 / 2 * slice n m.K x x i

theorem slice_line (x v : Vec R) (t : R) {i : Nat} (hi : i < n) :
    slice n m.K (line x v t) (line x v t) i
      = slice n m.K x x i + 2 * t * slice n m.K x v i + t ^ 2 * slice n m.K v v i := by
  have swap : slice n m.K v x i = slice n m.K x v i := by
    rw [slice, sum_comm]
    exact sum_congr fun j hj => sum_congr fun k hk => by
      rw [(m.K_symmetric i hi j hj k hk).2]; grind
  have : slice n m.K (line x v t) (line x v t) i = slice n m.K x x i + t * slice n m.K x v i
      + t * slice n m.K v x i + t ^ 2 * slice n m.K v v i := by
    simp only [slice, line, mul_sum, ← sum_add]
    exact sum_congr fun _ _ => sum_congr (by grind)
  grind

theorem dot_mulVec_comm (x y : Vec R) : dot n x (mulVec n m.H y) = dot n y (mulVec n m.H x) := by
  simp only [dot, mulVec, mul_sum]
  rw [sum_comm]
  exact sum_congr fun i hi => sum_congr fun j hj => by rw [m.H_symmetric i hi j hj]; grind

theorem dot_slice_rotate (x y z : Vec R) :
    dot n x (slice n m.K y z) = dot n z (slice n m.K x y) := by
  simp only [dot, slice, mul_sum]
  rw [sum_congr fun _ _ => sum_comm _ _, sum_comm]
  refine sum_congr fun k hk => sum_congr fun i hi => sum_congr fun j hj => ?_
  rw [(m.K_symmetric k hk i hi j hj).1, (m.K_symmetric i hi j hj k hk).2]
  grind

/-- `gradient` is the gradient of `value`: it gives the term in `t` along every line. -/
theorem value_line (x v : Vec R) (t : R) :
    m.value (line x v t) = m.value x + t * dot n v (m.gradient x)
      + t ^ 2 / 2 * (dot n v (mulVec n m.H v) + dot n v (slice n m.K x v))
      + t ^ 3 / 6 * dot n v (slice n m.K v v) := by
  have linear : dot n (line x v t) m.g = dot n x m.g + t * dot n v m.g := by
    simp only [dot, line, mul_sum, ← sum_add]
    exact sum_congr (by grind)
  have cubic : dot n (line x v t) (slice n m.K (line x v t) (line x v t))
      = dot n x (slice n m.K x x) + 2 * t * dot n x (slice n m.K x v)
        + t ^ 2 * dot n x (slice n m.K v v) + t * dot n v (slice n m.K x x)
        + 2 * t ^ 2 * dot n v (slice n m.K x v) + t ^ 3 * dot n v (slice n m.K v v) := by
    simp only [dot, mul_sum, ← sum_add]
    exact sum_congr fun i hi => by rw [m.slice_line x v t hi, line]; grind
  have slope : dot n v (m.gradient x)
      = dot n v m.g + dot n v (mulVec n m.H x) + 1 / 2 * dot n v (slice n m.K x x) := by
    simp only [dot, gradient, mul_sum, ← sum_add]
    exact sum_congr (by grind)
  rw [value, value, linear, cubic, slope, mulVec_line, dot_line_line, m.dot_mulVec_comm x v,
    m.dot_slice_rotate x x v, m.dot_slice_rotate x v v]
  grind

/-- `H Δ = -g`. -/
def IsNewtonStep (Δ : Vec R) : Prop := ∀ i < n, mulVec n m.H Δ i = -m.g i

/-- `H J` is the identity. -/
def IsInverse (J : Mat R) : Prop := ∀ i < n, ∀ k < n, (∑ j < n, m.H i j * J j k) = basis i k

/-- Chebyshev's correction to the step `Δ`, which is `-½ H⁻¹ K[Δ, Δ, ·]`. -/
def correction (J : Mat R) (Δ : Vec R) : Vec R :=
  fun i => -(1 / 2) * mulVec n J (slice n m.K Δ Δ) i

variable {m} {J : Mat R} {Δ : Vec R} {i : Nat}

/-- A Newton step leaves the gradient `½ K[Δ, Δ, ·]`. -/
theorem newton_residual (newton : m.IsNewtonStep Δ) (hi : i < n) :
    m.gradient Δ i = 1 / 2 * slice n m.K Δ Δ i := by
  rw [gradient, newton i hi]
  grind

theorem mulVec_correction (inverse : m.IsInverse J) (hi : i < n) :
    mulVec n m.H (m.correction J Δ) i = -(1 / 2) * slice n m.K Δ Δ i := by
  calc mulVec n m.H (m.correction J Δ) i
      = ∑ k < n, (∑ j < n, m.H i j * J j k) * (-(1 / 2) * slice n m.K Δ Δ k) := by
        simp only [mulVec, correction, mul_sum, sum_mul]
        rw [sum_comm]
        exact sum_congr fun _ _ => sum_congr (by grind)
    _ = ∑ k < n, basis i k * (-(1 / 2) * slice n m.K Δ Δ k) :=
        sum_congr fun k hk => by rw [inverse i hi k hk]
    _ = _ := by rw [sum_single hi (by grind [basis])]; grind [basis]

/-- The correction `c` removes that term, and leaves exactly `K[Δ, c, ·] + ½ K[c, c, ·]`. -/
theorem chebyshev_remainder (newton : m.IsNewtonStep Δ) (inverse : m.IsInverse J) (hi : i < n) :
    m.gradient (fun j => Δ j + m.correction J Δ j) i
      = slice n m.K Δ (m.correction J Δ) i
        + 1 / 2 * slice n m.K (m.correction J Δ) (m.correction J Δ) i := by
  have : (fun j => Δ j + m.correction J Δ j) = line Δ (m.correction J Δ) 1 := by
    funext j; grind [line]
  rw [this, gradient, m.slice_line _ _ _ hi, mulVec_line, line, newton i hi,
    mulVec_correction inverse hi]
  grind

/-- Bounds in the maximum norm: `δ` on the step, `M` on `K` and `μ` on the inverse of `H`. -/
def Bounds (m : Cubic R n) (J : Mat R) (Δ : Vec R) (δ M μ : R) : Prop :=
  ∀ i < n, abs (Δ i) ≤ δ ∧ (∑ j < n, ∑ k < n, abs (m.K i j k)) ≤ M ∧ (∑ j < n, abs (J i j)) ≤ μ

variable {δ M μ : R}

/-- Newton's step leaves a gradient of second order in the step. -/
theorem newton_bound (newton : m.IsNewtonStep Δ) (bounds : m.Bounds J Δ δ M μ) (hi : i < n) :
    abs (m.gradient Δ i) ≤ M * δ ^ 2 / 2 := by
  have step := fun j hj => (bounds j hj).1
  have := abs_slice_le hi (bounds i hi).2.1 step step
  rw [newton_residual newton hi]
  grind [abs]

/-- The corrected step leaves a gradient of third order. -/
theorem chebyshev_bound (newton : m.IsNewtonStep Δ) (inverse : m.IsInverse J)
    (bounds : m.Bounds J Δ δ M μ) (hi : i < n) :
    abs (m.gradient (fun j => Δ j + m.correction J Δ j) i)
      ≤ μ * M ^ 2 * δ ^ 3 / 2 + μ ^ 2 * M ^ 3 * δ ^ 4 / 8 := by
  have step := fun j hj => (bounds j hj).1
  have small : ∀ j < n, abs (m.correction J Δ j) ≤ μ * M * δ ^ 2 / 2 := fun j hj => by
    have := abs_mulVec_le hj (bounds j hj).2.2 fun k hk =>
      abs_slice_le hk (bounds k hk).2.1 step step
    grind [correction, abs]
  have := abs_slice_le hi (bounds i hi).2.1 step small
  have := abs_slice_le hi (bounds i hi).2.1 small small
  rw [chebyshev_remainder newton inverse hi]
  grind [abs]

end Cubic
end Kenian
