import Proofs.Cap
import Proofs.Chebyshev
import Proofs.MovingAverage
import Proofs.Polynomial
import Proofs.Probing
import Proofs.Shards

/-!
Rational instances that meet each theorem's hypotheses, so that none holds for want of a case.
Others show that a hypothesis is needed.
-/

namespace Kenian

def vec (entries : List Rat) : Vec Rat := fun i => entries.getD i 0

def mat (rows : List (List Rat)) : Mat Rat := fun i => vec (rows.getD i [])

namespace Instances

/-! ## Chebyshev's correction -/

def cubic : Cubic Rat 2 where
  g := vec [-1 / 100, 0]
  H := mat [[2, 1], [1, 1]]
  K i j k := vec [1, 2, 0, -1] (i + j + k)
  H_symmetric := by unfold Symmetric; decide +kernel
  K_symmetric := by grind

def inverse := mat [[1, -1], [-1, 2]]

def newton := vec [1 / 100, -1 / 100]

theorem cubic_meets_hypotheses :
    cubic.IsNewtonStep newton ∧ cubic.IsInverse inverse
      ∧ cubic.Bounds inverse newton (1 / 100) 5 3 := by
  unfold Cubic.IsNewtonStep Cubic.IsInverse Cubic.Bounds
  decide +kernel

theorem correction_shrinks_gradient :
    let before := cubic.gradient newton
    let after := cubic.gradient fun j => newton j + cubic.correction inverse newton j
    0 < dot 2 after after ∧ dot 2 after after < dot 2 before before / 100 := by
  decide +kernel

/-! ## The cap -/

/-- `|Δ0|_D = 5` and `|κ̂/D|_D = 10`, so the root is exactly ½. -/
def update (cap : Rat) : Update Rat where
  size := 2
  lr _ := 1
  momentum := vec [3, 8]
  denominator := vec [1, 4]
  sliceAverage := vec [-6, -16]
  cap := cap

theorem update_meets_hypotheses :
    let u := update (1 / 10)
    u.Valid ∧ u.IsRootAtMost (1 / 2) ∧ (1 / 2) ^ 2 = u.ratio ∧ 0 < u.cap ∧ u.cap < 1
      ∧ (∀ i < u.size, u.lr i = 1) ∧ (∃ i < u.size, u.momentum i ≠ 0)
      ∧ 5 ^ 2 = u.normSq u.base ∧ (1 / 4) ^ 2 = u.deviationSq (1 / 2) (1 / 2) := by
  unfold Update.Valid Update.IsRootAtMost
  decide +kernel

theorem rounded_root_meets_hypotheses :
    (51 / 100) ^ 2 ≤ (102 / 100) ^ 2 * (update (1 / 10)).ratio := by
  decide +kernel

theorem smaller_scale_meets_hypotheses :
    let u := update (1 / 10)
    1 / 30 ≤ u.freeScale ∧ (1 / 30) ^ 2 * u.normSq u.correction ≤ u.cap ^ 2 * u.normSq u.base := by
  decide +kernel

theorem cap_is_reached :
    let u := update (1 / 10)
    u.deviationSq (1 / 2) 1 = u.cap ^ 2 * u.normSq u.base := by
  decide +kernel

theorem cap_of_one_can_stall : dot 2 (update 1).momentum ((update 1).step (1 / 2) 1) = 0 := by
  decide +kernel

/-! ## Jets -/

/-- `x ↦ x³` has the jet that the chain rule asks for, at every point. -/
theorem cube_hasJet (x : Rat) : HasJet (fun h => (x + h) ^ 3) ⟨x ^ 3, 3 * x ^ 2, 6 * x / 2⟩ :=
  ⟨fun _ => 1, .const 1, by grind [Jet.eval]⟩

theorem chain_rule_on_cube : HasJet (fun t : Rat => (2 + t * 5) ^ 3) ⟨8, 60, 150⟩ := by
  have := HasJet.compose (f := fun x : Rat => x ^ 3) (a := ⟨2, 5, 0⟩) (cube_hasJet 2)
    ⟨_, .affine 2 5⟩
  rwa [show Jet.compose _ _ _ _ = (⟨8, 60, 150⟩ : Jet Rat) by decide +kernel] at this

/-! ## Probing -/

def tridiagonal := mat [[4, 1, 0], [1, 5, -2], [0, -2, 6]]

theorem tridiagonal_meets_hypotheses :
    Symmetric 3 tridiagonal ∧ (∀ i < 3, chainColor 1 i < 2)
      ∧ (∀ i < 3, ∀ j < 3, i + 1 < j ∨ j + 1 < i → tridiagonal i j = 0)
      ∧ ∀ i < 3, vec [1, -1, -1] i = 1 ∨ vec [1, -1, -1] i = -1 := by
  unfold Symmetric
  decide +kernel

theorem tridiagonal_vanishes_within_colors :
    ∀ i < 3, ∀ j < 3, i ≠ j → chainColor 1 i = chainColor 1 j → tridiagonal i j = 0 := by
  intro i _ j _ _ same
  exact tridiagonal_meets_hypotheses.2.2.1 i ‹_› j ‹_› (by unfold chainColor at same; omega)

/-- By going through all eight draws, without the variance's formula. -/
theorem one_color_is_noisy :
    signs.expect 3 (fun z => (sweep 3 tridiagonal (chainColor 0) 1 z - 15) ^ 2) = 20 := by
  decide +kernel

/-! ## Shards -/

/-- Four targets, none, one that is ignored, and one. The two in the middle report nonsense. -/
def shards : List (Shard Rat) :=
  [⟨List.replicate 4 ⟨1, 2⟩, 2⟩, ⟨[], 999⟩, ⟨[⟨0, 7⟩], -999⟩, ⟨[⟨1, 200⟩], 200⟩]

theorem shards_meet_hypotheses :
    (∀ s ∈ shards, s.Valid) ∧ (wholeBatch shards).count ≠ 0 ∧ (reports shards).mean = 208 / 5 := by
  unfold Shard.Valid
  decide +kernel

/-! ## The moving average -/

def skewed : Law Rat (Vec Rat) where
  size := 2
  chance := vec [1 / 3, 2 / 3]
  outcome := mat [[2, -4], [-1, 2]]
  total := by decide +kernel

theorem skewed_is_noise :
    (∀ j < 2, skewed.signal j = 0) ∧ (skewed.mean fun κ => dot 2 κ κ) = 10 := by
  decide +kernel

/-- By going through all eight sequences: `Σw² = 1/4 + 1/16 + 1/64`, times 10. -/
theorem skewed_average :
    skewed.expect 3 (fun κ => dot 2 (average (1 / 2) κ 3) (average (1 / 2) κ 3)) = 210 / 64 := by
  decide +kernel

end Instances
end Kenian
