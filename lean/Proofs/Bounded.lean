import Proofs.OrderedField

/-! Functions that stay bounded near zero. A remainder is `t³` times one of them. -/

namespace Kenian
variable {R : Type} [OrderedField R] {f g : R → R}

def BoundedNearZero (f : R → R) : Prop := ∃ δ M, 0 < δ ∧ ∀ t, abs t ≤ δ → abs (f t) ≤ M

/-- A positive number that lies below `δ`, and below `ε` even after it is multiplied by `M`. -/
theorem exists_small {δ ε : R} (M : R) (hδ : 0 < δ) (hε : 0 < ε) :
    ∃ t, 0 < t ∧ t ≤ δ ∧ t * M < ε := by
  have hM : 0 < abs M + 1 ∧ M ≤ abs M := by grind [abs]
  have pos := div_pos hε hM.1
  have cancel : ε / (abs M + 1) * (abs M + 1) = ε := Lean.Grind.Field.div_mul_cancel (by grind)
  generalize ε / (abs M + 1) = q at *
  have small : 0 < min δ q ∧ min δ q ≤ δ ∧ min δ q ≤ q := by grind [min]
  refine ⟨min δ q, small.1, small.2.1, ?_⟩
  have := mul_le_mul_left hM.2 (Std.le_of_lt small.1)
  have := mul_le_mul_left small.2.2 (abs_nonneg M)
  subst cancel
  grind

namespace BoundedNearZero

theorem const (c : R) : BoundedNearZero fun _ => c := ⟨1, abs c, by grind, by grind⟩

theorem self : BoundedNearZero fun t : R => t := ⟨1, 1, by grind, by grind⟩

theorem add : BoundedNearZero f → BoundedNearZero g → BoundedNearZero fun t => f t + g t
  | ⟨δ, M, _, hf⟩, ⟨ε, N, _, hg⟩ => ⟨min δ ε, M + N, by grind [min], fun t _ => by
    have := hf t (by grind [min])
    have := hg t (by grind [min])
    have := abs_add_le (f t) (g t)
    grind⟩

theorem mul : BoundedNearZero f → BoundedNearZero g → BoundedNearZero fun t => f t * g t
  | ⟨δ, M, _, hf⟩, ⟨ε, N, _, hg⟩ => ⟨min δ ε, M * N, by grind [min], fun t _ =>
    abs_mul_le (hf t (by grind [min])) (hg t (by grind [min]))⟩

/-- `t · g t` tends to zero, so it stays where `f` is bounded. -/
theorem comp : BoundedNearZero f → BoundedNearZero g → BoundedNearZero fun t => f (t * g t)
  | ⟨_, M, hδ, hf⟩, ⟨_, N, hε, hg⟩ =>
    have ⟨η, hη, below, small⟩ := exists_small N hε hδ
    ⟨η, M, hη, fun t ht => hf _ <|
      Std.le_trans (abs_mul_le ht (hg t (Std.le_trans ht below))) (Std.le_of_lt small)⟩

/-- A constant that equals `t · f t` away from zero is zero. -/
theorem eq_zero {c : R} (bounded : BoundedNearZero f) (h : ∀ t, t ≠ 0 → c = t * f t) : c = 0 := by
  obtain ⟨δ, M, hδ, hf⟩ := bounded
  false_or_by_contra
  obtain ⟨t, ht, below, small⟩ := exists_small (ε := abs c) M hδ (by grind [abs])
  have size : abs t ≤ t := by grind [abs]
  have := abs_mul_le size (hf t (Std.le_trans size below))
  rw [← h t (by grind)] at this
  grind

end BoundedNearZero

/-- Shows that sums and products of constants, of `t` and of bounded functions are bounded. -/
macro "bounded" : tactic => `(tactic| repeat' first
  | with_reducible assumption
  | with_reducible exact BoundedNearZero.const _
  | with_reducible exact BoundedNearZero.self
  | with_reducible apply BoundedNearZero.add
  | with_reducible apply BoundedNearZero.mul)

end Kenian
