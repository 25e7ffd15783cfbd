import Proofs.Bounded

/-!
The rules for 2-jets. As in the Taylor engine, the coefficients are Taylor's: `second` is half the
second derivative.
-/

namespace Kenian

structure Jet (R : Type) where
  value : R
  first : R
  second : R
  deriving DecidableEq

variable {R : Type} [OrderedField R]

namespace Jet

def eval (a : Jet R) (t : R) : R := a.value + t * a.first + t * t * a.second

def plus (a b : Jet R) : Jet R := ⟨a.value + b.value, a.first + b.first, a.second + b.second⟩

def times (a b : Jet R) : Jet R :=
  ⟨a.value * b.value, a.first * b.value + a.value * b.first,
    a.second * b.value + a.first * b.first + a.value * b.second⟩

/-- The jet of `f (x t)`, from `f` and its first two derivatives at `x.value`. -/
def compose (f f₁ f₂ : R) (x : Jet R) : Jet R :=
  ⟨f, f₁ * x.first, f₁ * x.second + f₂ / 2 * x.first * x.first⟩

/-- What `times` leaves out, over `t³`, when the factors have the remainders `r` and `s`. -/
def timesRemainder (a b : Jet R) (r s : R → R) (t : R) : R :=
  a.first * b.second + a.second * b.first + t * (a.second * b.second)
    + a.eval t * s t + b.eval t * r t + t * t * t * r t * s t

end Jet

/-- `f t` is exactly the jet's quadratic plus `t³ r t`, and `r` is bounded near zero. -/
def Expands (f : R → R) (a : Jet R) (r : R → R) : Prop :=
  BoundedNearZero r ∧ ∀ t, f t = a.eval t + t ^ 3 * r t

/-- `f t = value + first · t + second · t² + O(t³)`. -/
def HasJet (f : R → R) (a : Jet R) : Prop := ∃ r, Expands f a r

variable {f g r s : R → R} {a b : Jet R}

theorem Expands.affine (c d : R) : Expands (fun t => c + t * d) ⟨c, d, 0⟩ fun _ => 0 :=
  ⟨.const 0, by grind [Jet.eval]⟩

theorem Expands.const (c : R) : Expands (fun _ => c) ⟨c, 0, 0⟩ fun _ => 0 :=
  ⟨.const 0, by grind [Jet.eval]⟩

theorem Expands.plus (hf : Expands f a r) (hg : Expands g b s) :
    Expands (fun t => f t + g t) (a.plus b) fun t => r t + s t :=
  ⟨hf.1.add hg.1, fun t => by simp only [hf.2 t, hg.2 t, Jet.eval, Jet.plus]; grind⟩

theorem Expands.times (hf : Expands f a r) (hg : Expands g b s) :
    Expands (fun t => f t * g t) (a.times b) (a.timesRemainder b r s) := by
  obtain ⟨_, hf⟩ := hf
  obtain ⟨_, hg⟩ := hg
  refine ⟨by unfold Jet.timesRemainder Jet.eval; bounded, fun t => ?_⟩
  simp only [hf t, hg t, Jet.eval, Jet.times, Jet.timesRemainder]
  clear hf hg
  grind

namespace HasJet

/-- The sum rule. -/
theorem plus : HasJet f a → HasJet g b → HasJet (fun t => f t + g t) (a.plus b)
  | ⟨_, hf⟩, ⟨_, hg⟩ => ⟨_, hf.plus hg⟩

/-- The product rule. -/
theorem times : HasJet f a → HasJet g b → HasJet (fun t => f t * g t) (a.times b)
  | ⟨_, hf⟩, ⟨_, hg⟩ => ⟨_, hf.times hg⟩

/-- The chain rule, for any `f` that has a jet at the inner function's value. -/
theorem compose {f₀ f₁ f₂ : R} (outer : HasJet (fun h => f (a.value + h)) ⟨f₀, f₁, f₂ / 2⟩)
    (inner : HasJet g a) : HasJet (fun t => f (g t)) (a.compose f₀ f₁ f₂) := by
  obtain ⟨r, hr, hf⟩ := outer
  obtain ⟨s, hs, hg⟩ := inner
  -- The inner function moves by `t · slope t`, and `slope t` differs from `first` by `t · bend t`.
  let bend t := a.second + t * s t
  let slope t := a.first + t * bend t
  have : BoundedNearZero bend := by unfold bend; bounded
  have : BoundedNearZero slope := by unfold slope; bounded
  have := hr.comp this
  refine ⟨fun t => f₁ * s t + f₂ / 2 * bend t * (a.first + slope t)
    + slope t * slope t * slope t * r (t * slope t), by bounded, fun t => ?_⟩
  have moved : g t = a.value + t * slope t := by rw [hg t, Jet.eval]; grind
  simp only [moved, hf, Jet.eval, Jet.compose, slope, bend]
  clear hf hg moved
  grind

/-- A function has at most one jet, so the rules give the only right answer. -/
theorem unique (ha : HasJet f a) (hb : HasJet f b) : a = b := by
  obtain ⟨r, _, ha⟩ := ha
  obtain ⟨s, _, hb⟩ := hb
  obtain ⟨a₀, a₁, a₂⟩ := a
  obtain ⟨b₀, b₁, b₂⟩ := b
  have same t := (ha t).symm.trans (hb t)
  simp only [Jet.eval] at same
  clear ha hb
  obtain rfl : a₀ = b₀ := by have := same 0; grind
  have first : a₁ - b₁ = 0 :=
    BoundedNearZero.eq_zero (f := fun t => b₂ - a₂ + t * (s t + -1 * r t)) (by bounded)
      fun t _ => by have := same t; grind
  have second : a₂ - b₂ = 0 :=
    BoundedNearZero.eq_zero (f := fun t => s t + -1 * r t) (by bounded)
      fun t _ => by have := same t; grind
  grind

/-- The remainder is of third order. -/
theorem remainder_bound (h : HasJet f a) :
    ∃ δ M, 0 < δ ∧ ∀ t, abs t ≤ δ → abs (f t - a.eval t) ≤ M * abs t ^ 3 := by
  obtain ⟨r, ⟨δ, M, hδ, hr⟩, hf⟩ := h
  refine ⟨δ, M, hδ, fun t ht => ?_⟩
  have size := Std.le_refl (abs t)
  have := abs_mul_le (abs_mul_le (abs_mul_le (hr t ht) size) size) size
  rw [show f t - a.eval t = r t * t * t * t by have := hf t; grind]
  grind

end HasJet
end Kenian
