import Proofs.Jet
import Proofs.Sum

/-! A polynomial loss: its jet along a line holds `uᵀHu`, whose gradient is `K[u, u, ·]`. -/

namespace Kenian

/-- A polynomial in `n` variables, as the program that computes it. -/
inductive Polynomial (R : Type) (n : Nat) where
  | const (c : R)
  | var (i : Fin n)
  | add (p q : Polynomial R n)
  | mul (p q : Polynomial R n)

variable {R : Type} [OrderedField R] {n : Nat}

/-- `f` has the derivative `d` at zero. By `HasJet.unique` it has no other. -/
def HasSlope (f : R → R) (d : R) : Prop := ∃ a, HasJet f a ∧ a.first = d

theorem HasSlope.scale {f : R → R} {d : R} (c : R) :
    HasSlope f d → HasSlope (fun t => f t * c) (d * c)
  | ⟨_, h, _⟩ => ⟨_, h.times ⟨_, .const c⟩, by grind [Jet.times]⟩

theorem HasSlope.sum {f : Nat → R → R} {d : Vec R} (h : ∀ i, HasSlope (f i) (d i)) (n : Nat) :
    HasSlope (fun t => ∑ i < n, f i t) (sum n d) := by
  induction n with
  | zero => exact ⟨_, ⟨_, .const 0⟩, rfl⟩
  | succ n ih =>
    obtain ⟨a, ha, _⟩ := ih
    obtain ⟨b, hb, _⟩ := h n
    exact ⟨_, ha.plus hb, by grind [Jet.plus, Kenian.sum]⟩

namespace Polynomial

def eval (θ : Vec R) : Polynomial R n → R
  | const c => c
  | var i => θ i
  | add p q => p.eval θ + q.eval θ
  | mul p q => p.eval θ * q.eval θ

/-- The engine's forward pass along the line `θ + t u`. -/
def jet (θ u : Vec R) : Polynomial R n → Jet R
  | const c => ⟨c, 0, 0⟩
  | var i => ⟨θ i, u i, 0⟩
  | add p q => (p.jet θ u).plus (q.jet θ u)
  | mul p q => (p.jet θ u).times (q.jet θ u)

/-- Taylor's remainder over `t³`, itself a polynomial in `t`. -/
def remainder (θ u : Vec R) : Polynomial R n → R → R
  | const _ | var _ => fun _ => 0
  | add p q => fun t => p.remainder θ u t + q.remainder θ u t
  | mul p q => (p.jet θ u).timesRemainder (q.jet θ u) (p.remainder θ u) (q.remainder θ u)

/-- The derivative in the direction `u`, by the rules of calculus. -/
def along (u : Vec R) : Polynomial R n → Polynomial R n
  | const _ => const 0
  | var i => const (u i)
  | add p q => add (p.along u) (q.along u)
  | mul p q => add (mul (p.along u) q) (mul p (q.along u))

/-- `H i j = ∂ᵢ ∂ⱼ p`. -/
def hessian (p : Polynomial R n) (θ : Vec R) : Mat R :=
  fun i j => ((p.along (basis j)).along (basis i)).eval θ

/-- `K i j k = ∂ᵢ ∂ⱼ ∂ₖ p`. -/
def third (p : Polynomial R n) (θ : Vec R) : Nat → Mat R :=
  fun i j k => (((p.along (basis k)).along (basis j)).along (basis i)).eval θ

variable (p : Polynomial R n) (θ u v : Vec R)

/-- Taylor's theorem: `p (θ + t u)` is the jet's quadratic plus exactly `t³ · remainder t`. -/
theorem taylor : Expands (fun t => p.eval (line θ u t)) (p.jet θ u) (p.remainder θ u) := by
  induction p with
  | const c => exact .const c
  | var i => exact .affine (θ i) (u i)
  | add _ _ hp hq => exact hp.plus hq
  | mul _ _ hp hq => exact hp.times hq

theorem jet_eq : p.jet θ u = ⟨p.eval θ, (p.along u).eval θ, ((p.along u).along u).eval θ / 2⟩ := by
  induction p <;> simp only [jet, along, eval, Jet.plus, Jet.times, Jet.mk.injEq, *] <;> grind

/-- `along` is the derivative in the sense of limits too, so `hessian` and `third` are. -/
theorem hasSlope : HasSlope (fun t => p.eval (line θ u t)) ((p.along u).eval θ) :=
  ⟨_, ⟨_, p.taylor θ u⟩, by rw [jet_eq]⟩

theorem along_comm : ((p.along u).along v).eval θ = ((p.along v).along u).eval θ := by
  induction p <;> simp only [along, eval, *] <;> grind

theorem along_eq_sum : (p.along u).eval θ = ∑ i < n, (p.along (basis i)).eval θ * u i := by
  induction p with
  | const c => exact (sum_eq_zero (by grind [along, eval])).symm
  | var k => rw [sum_single k.isLt] <;> grind [along, eval, basis]
  | add p q hp hq | mul p q hp hq =>
    simp only [along, eval, hp, hq, mul_sum, sum_mul, ← sum_add]
    exact sum_congr (by grind)

/-- Twice the jet's last coefficient is `uᵀHu`. -/
theorem curvature_eq : 2 * (p.jet θ u).second = quadratic n (p.hessian θ) u := by
  have : 2 * (p.jet θ u).second = ((p.along u).along u).eval θ := by rw [jet_eq]; grind
  rw [this, along_eq_sum]
  refine sum_congr fun i _ => ?_
  rw [along_comm, along_eq_sum, sum_mul]
  exact sum_congr fun j _ => by rw [along_comm, hessian]; grind

/-- The derivative of `uᵀHu` in coordinate `i`, with `u` held constant, is `K[u, u, i]`. -/
theorem gradient_of_curvature (i : Nat) :
    HasSlope (fun t => 2 * (p.jet (line θ (basis i) t) u).second) (slice n (p.third θ) u u i) := by
  simp only [curvature_eq]
  exact .sum (fun j => .sum (fun k => ((hasSlope _ θ (basis i)).scale (u j)).scale (u k)) n) n

end Polynomial
end Kenian
