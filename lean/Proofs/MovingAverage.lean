import Proofs.Expectation

/-! How much of the slices' noise stays in their moving average `κ̂`. -/

namespace Kenian
variable {R : Type} [OrderedField R]

/-- `κ̂` after `t` probes with the slices `κ 0, …, κ (t - 1)`. It starts at zero. -/
def average (β : R) (κ : Nat → Vec R) : (t : Nat) → Vec R
  | 0 => fun _ => 0
  | t + 1 => fun j => average β κ t j + (1 - β) * (κ t j - average β κ t j)

/-- The weight `w_i` of probe `i` after `t` probes. -/
def weight (β : R) (t i : Nat) : R := (1 - β) * β ^ (t - 1 - i)

/-- `Σ w_i²`. -/
def noiseShare (β : R) (t : Nat) : R := ∑ i < t, weight β t i ^ 2

variable (β : R) (t : Nat)

theorem weight_succ {i : Nat} (hi : i < t) : weight β (t + 1) i = β * weight β t i := by
  rw [weight, weight, show t + 1 - 1 - i = t - 1 - i + 1 by omega, Lean.Grind.Semiring.pow_succ]
  grind

theorem weight_last : weight β (t + 1) t = 1 - β := by
  rw [weight, show t + 1 - 1 - t = 0 by omega]
  grind

theorem average_eq (κ : Nat → Vec R) (j : Nat) :
    average β κ t j = ∑ i < t, weight β t i * κ i j := by
  induction t with
  | zero => rfl
  | succ t ih =>
    rw [sum, weight_last, sum_congr (g := fun i => β * (weight β t i * κ i j))
      fun i hi => by rw [weight_succ β t hi]; grind, ← mul_sum, ← ih]
    grind [average]

theorem sum_weight : sum t (weight β t) = 1 - β ^ t := by
  induction t with
  | zero => grind [sum]
  | succ t ih =>
    rw [sum, weight_last, sum_congr fun _ => weight_succ β t, ← mul_sum, ih,
      Lean.Grind.Semiring.pow_succ]
    grind

/-- The recursion that tracks `Σ w_i²` in one number, from `noiseShare β 0 = 0`. -/
theorem noiseShare_succ : noiseShare β (t + 1) = β ^ 2 * noiseShare β t + (1 - β) ^ 2 := by
  rw [noiseShare, noiseShare, sum, weight_last, mul_sum]
  congr 1
  exact sum_congr fun i hi => by rw [weight_succ β t hi]; grind

/-- Its closed form. -/
theorem noiseShare_eq (hβ : 0 ≤ β) : noiseShare β t = (1 - β) / (1 + β) * (1 - β ^ (2 * t)) := by
  have : 1 + β ≠ 0 := by grind
  induction t with
  | zero => simp only [noiseShare, sum]; grind
  | succ t ih =>
    rw [noiseShare_succ, ih, Nat.mul_succ, Lean.Grind.Semiring.pow_add]
    clear ih
    generalize β ^ (2 * t) = power
    grind

variable (n : Nat) (law : Law R (Vec R))

/-- The signal `E κ`. -/
def Law.signal : Vec R := fun j => law.mean (· j)

/-- For independent slices of one law, `E|κ̂|² = ((Σw)² - Σw²) · |Eκ|² + Σw² · E|κ|²`. -/
theorem signal_and_noise :
    law.expect t (fun κ => dot n (average β κ t) (average β κ t))
      = ((1 - β ^ t) ^ 2 - noiseShare β t) * dot n law.signal law.signal
        + noiseShare β t * law.mean fun κ => dot n κ κ := by
  have square (x : R) : x * x = x ^ 2 := by grind
  simp only [dot, square, average_eq, Law.expect_sum, Law.mean_sum]
  rw [mul_sum, mul_sum, ← sum_add, ← sum_weight]
  exact sum_congr fun j _ => law.expect_weighted_sq t (weight β t) (· j)

/-- For noise alone, `E|κ̂|² = Σw² · E|κ|²`. -/
theorem noise_identity (zeroMean : ∀ j < n, law.signal j = 0) :
    law.expect t (fun κ => dot n (average β κ t) (average β κ t))
      = noiseShare β t * law.mean fun κ => dot n κ κ := by
  have : dot n law.signal law.signal = 0 := sum_eq_zero (by grind)
  rw [signal_and_noise, this]
  grind

end Kenian
