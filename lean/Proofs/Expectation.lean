import Proofs.Sum

/-! Expectation over independent draws from a finite distribution. -/

namespace Kenian

/-- Outcome `k < size` is `outcome k`, and has the probability `chance k`. -/
structure Law (R : Type) [OrderedField R] (α : Type) where
  size : Nat
  chance : Nat → R
  outcome : Nat → α
  total : sum size chance = 1

/-- The sequence `x` with `a` in place `n`. -/
def put {α : Type} (x : Nat → α) (n : Nat) (a : α) : Nat → α := fun i => if i = n then a else x i

variable {R α : Type} [OrderedField R]

theorem sum_put (n : Nat) (f : Nat → α → R) (x : Nat → α) (a : α) :
    (∑ i < n + 1, f i (put x n a i)) = (∑ i < n, f i (x i)) + f n a := by
  rw [sum, sum_congr (g := fun i => f i (x i)) (by grind [put]), put, if_pos rfl]

namespace Law
variable (law : Law R α)

/-- The expectation over one draw. -/
def mean (f : α → R) : R := ∑ k < law.size, law.chance k * f (law.outcome k)

/-- The expectation over `n` independent draws: average out the last, then the others. -/
def expect : (n : Nat) → ((Nat → α) → R) → R
  | 0, F => F fun _ => law.outcome 0
  | n + 1, F => expect n fun x => law.mean fun a => F (put x n a)

theorem mean_const (c : R) : law.mean (fun _ => c) = c := by
  rw [mean, ← sum_mul, law.total]
  grind

theorem mean_add (f g : α → R) : law.mean (fun a => f a + g a) = law.mean f + law.mean g := by
  simp only [mean, ← sum_add]
  exact sum_congr (by grind)

theorem mean_scale (c : R) (f : α → R) : law.mean (fun a => c * f a) = c * law.mean f := by
  simp only [mean, mul_sum]
  exact sum_congr (by grind)

theorem mean_sum (m : Nat) (f : Nat → α → R) :
    law.mean (fun a => ∑ j < m, f j a) = ∑ j < m, law.mean (f j) := by
  induction m <;> simp only [sum, mean_const, mean_add, *]

theorem expect_congr {n : Nat} {F G : (Nat → α) → R} (h : ∀ x, F x = G x) :
    law.expect n F = law.expect n G := by rw [funext h]

theorem expect_const (n : Nat) (c : R) : law.expect n (fun _ => c) = c := by
  induction n <;> simp only [expect, mean_const, *]

theorem expect_add (n : Nat) (F G : (Nat → α) → R) :
    law.expect n (fun x => F x + G x) = law.expect n F + law.expect n G := by
  induction n generalizing F G <;> simp only [expect, mean_add, *]

theorem expect_scale (n : Nat) (c : R) (F : (Nat → α) → R) :
    law.expect n (fun x => c * F x) = c * law.expect n F := by
  induction n generalizing F <;> simp only [expect, mean_scale, *]

theorem expect_sum (n m : Nat) (F : Nat → (Nat → α) → R) :
    law.expect n (fun x => ∑ j < m, F j x) = ∑ j < m, law.expect n (F j) := by
  induction m <;> simp only [sum, expect_const, expect_add, *]

theorem expect_weighted (n : Nat) (w : Vec R) (f : α → R) :
    law.expect n (fun x => ∑ i < n, w i * f (x i)) = sum n w * law.mean f := by
  induction n with
  | zero => simp only [expect, sum]; grind
  | succ n ih =>
    simp only [expect, sum_put n fun i a => w i * f a, mean_add, mean_const, mean_scale,
      expect_add, expect_const, ih]
    grind [sum]

/-- The second moment of a weighted sum of independent draws. -/
theorem expect_weighted_sq (n : Nat) (w : Vec R) (f : α → R) :
    law.expect n (fun x => (∑ i < n, w i * f (x i)) ^ 2)
      = (sum n w ^ 2 - ∑ i < n, w i ^ 2) * law.mean f ^ 2
        + (∑ i < n, w i ^ 2) * law.mean fun a => f a ^ 2 := by
  induction n with
  | zero => simp only [expect, sum]; grind
  | succ n ih =>
    have square (s y : R) : (s + w n * y) ^ 2 = s ^ 2 + 2 * w n * (s * y) + w n ^ 2 * y ^ 2 := by
      grind
    have swap (s : R) : s * law.mean f = law.mean f * s := by grind
    simp only [expect, sum_put n fun i a => w i * f a, square, mean_add, mean_const, mean_scale,
      swap (sum n _), expect_add, expect_const, expect_scale, ih, expect_weighted]
    simp only [sum]
    clear ih square swap
    grind

end Law
end Kenian
