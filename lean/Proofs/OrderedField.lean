/-! Ordered fields, and the nonlinear facts about them that `grind` must be told. -/

namespace Kenian
open Lean.Grind

/-- The numbers of every theorem here. The rationals are one such field, the reals another. -/
class OrderedField (R : Type) extends
    Field R, LE R, LT R, Std.LawfulOrderLT R, Std.IsLinearOrder R, OrderedRing R where
  decidableLE : DecidableLE R

instance : OrderedField Rat where
  decidableLE := inferInstance

variable {R : Type} [OrderedField R] {a b c d : R}

instance (priority := low) : DecidableLE R := OrderedField.decidableLE

theorem mul_nonneg (ha : 0 ≤ a) (hb : 0 ≤ b) : 0 ≤ a * b := OrderedRing.mul_nonneg ha hb

theorem mul_pos (ha : 0 < a) (hb : 0 < b) : 0 < a * b := OrderedRing.mul_pos ha hb

theorem sq_nonneg (a : R) : 0 ≤ a ^ 2 := OrderedRing.sq_nonneg

theorem mul_le_mul_left (h : a ≤ b) (hc : 0 ≤ c) : c * a ≤ c * b :=
  OrderedRing.mul_le_mul_of_nonneg_left h hc

theorem le_of_mul_le_mul_left (h : c * a ≤ c * b) (hc : 0 < c) : a ≤ b :=
  (Field.IsOrdered.mul_le_mul_iff_of_pos_left hc).mp h

theorem mul_le_mul (hab : a ≤ b) (hcd : c ≤ d) (ha : 0 ≤ a) (hc : 0 ≤ c) : a * c ≤ b * d := by
  have := mul_le_mul_left hcd ha
  have := mul_le_mul_left hab (c := d) (by grind)
  grind

theorem div_nonneg (ha : 0 ≤ a) (hb : 0 ≤ b) : 0 ≤ a / b := by
  rw [Field.div_eq_mul_inv]
  exact mul_nonneg ha (Field.IsOrdered.inv_nonneg_iff.mpr hb)

theorem div_pos (ha : 0 < a) (hb : 0 < b) : 0 < a / b := by
  rw [Field.div_eq_mul_inv]
  exact mul_pos ha (Field.IsOrdered.inv_pos_iff.mpr hb)

theorem sq_le_sq (ha : 0 ≤ a) (h : a ≤ b) : a ^ 2 ≤ b ^ 2 := by
  have := mul_le_mul h h ha ha
  grind

theorem le_of_sq_le_sq (hb : 0 ≤ b) (h : a ^ 2 ≤ b ^ 2) : a ≤ b := by
  false_or_by_contra
  have := mul_pos (a := a - b) (b := a + b) (by grind) (by grind)
  grind

def min (a b : R) : R := if a ≤ b then a else b

def abs (a : R) : R := if 0 ≤ a then a else -a

theorem abs_nonneg (a : R) : 0 ≤ abs a := by grind [abs]

theorem abs_add_le (a b : R) : abs (a + b) ≤ abs a + abs b := by grind [abs]

theorem abs_mul (a b : R) : abs (a * b) = abs a * abs b := by
  have := mul_nonneg (abs_nonneg a) (abs_nonneg b)
  have : abs a * abs b = a * b ∨ abs a * abs b = -(a * b) := by grind [abs]
  generalize abs a * abs b = p, a * b = q at *
  grind [abs]

theorem abs_mul_le (ha : abs a ≤ c) (hb : abs b ≤ d) : abs (a * b) ≤ c * d := by
  rw [abs_mul]
  exact mul_le_mul ha hb (abs_nonneg a) (abs_nonneg b)

end Kenian
