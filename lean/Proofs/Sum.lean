import Proofs.OrderedField

/-!
Finite sums. A vector is a function of its index, and a theorem in dimension `n` reads only the
indices below `n`.
-/

namespace Kenian

abbrev Vec (R : Type) := Nat → R
abbrev Mat (R : Type) := Nat → Nat → R

variable {R : Type} [OrderedField R] {n : Nat} {f g : Nat → R}

def sum : Nat → (Nat → R) → R
  | 0, _ => 0
  | n + 1, f => sum n f + f n

/-- The sum over `i = 0, …, n - 1`. -/
macro "∑ " i:ident " < " n:term:51 ", " body:term:67 : term => `(sum $n fun $i => $body)

theorem sum_congr (h : ∀ i < n, f i = g i) : sum n f = sum n g := by
  induction n <;> grind [sum]

theorem sum_eq_zero (h : ∀ i < n, f i = 0) : sum n f = 0 := by
  induction n <;> grind [sum]

theorem sum_add : (∑ i < n, (f i + g i)) = sum n f + sum n g := by
  induction n <;> grind [sum]

theorem mul_sum (c : R) : c * sum n f = ∑ i < n, c * f i := by
  induction n <;> grind [sum]

theorem sum_mul (c : R) : sum n f * c = ∑ i < n, f i * c := by
  induction n <;> grind [sum]

theorem sum_comm (m : Nat) (f : Mat R) : (∑ i < n, ∑ j < m, f i j) = ∑ j < m, ∑ i < n, f i j := by
  induction n with
  | zero => exact (sum_eq_zero fun _ _ => rfl).symm
  | succ n ih => simp only [sum, sum_add, ih]

/-- A sum in which only the term `k` can differ from zero. -/
theorem sum_single {k : Nat} (hk : k < n) (h : ∀ i < n, i ≠ k → f i = 0) : sum n f = f k := by
  induction n with
  | zero => omega
  | succ n ih =>
    have : k = n → sum n f = 0 := fun _ => sum_eq_zero (by grind)
    grind [sum]

theorem sum_le_sum (h : ∀ i < n, f i ≤ g i) : sum n f ≤ sum n g := by
  induction n with
  | zero => grind [sum]
  | succ n ih =>
    have := ih (by grind)
    have := h n (by omega)
    grind [sum]

theorem sum_nonneg (h : ∀ i < n, 0 ≤ f i) : 0 ≤ sum n f := by
  simpa only [sum_eq_zero fun _ _ => rfl] using sum_le_sum h

theorem le_sum {k : Nat} (hk : k < n) (h : ∀ i < n, 0 ≤ f i) : f k ≤ sum n f := by
  have := sum_le_sum (n := n) (f := fun i => if i = k then f i else 0) (g := f) (by grind)
  rwa [sum_single hk (by grind), if_pos rfl] at this

/-- The triangle inequality, with a bound for each term. -/
theorem abs_sum_le (h : ∀ i < n, abs (f i) ≤ g i) : abs (sum n f) ≤ sum n g := by
  induction n with
  | zero => grind [sum, abs]
  | succ n ih =>
    have := ih (by grind)
    have := h n (by omega)
    have := abs_add_le (sum n f) (f n)
    grind [sum]

def dot (n : Nat) (x y : Vec R) : R := ∑ i < n, x i * y i

/-- The product `A x`. -/
def mulVec (n : Nat) (A : Mat R) (x : Vec R) : Vec R := fun i => ∑ j < n, A i j * x j

/-- `xᵀ A x`. -/
def quadratic (n : Nat) (A : Mat R) (x : Vec R) : R := ∑ i < n, ∑ j < n, A i j * x i * x j

/-- `K[x, y, ·]`. -/
def slice (n : Nat) (K : Nat → Mat R) (x y : Vec R) : Vec R :=
  fun i => ∑ j < n, ∑ k < n, K i j k * x j * y k

/-- The `i`th unit vector, which is also row `i` of the identity matrix. -/
def basis (i : Nat) : Vec R := fun j => if j = i then 1 else 0

/-- The point `x + t v`. -/
def line (x v : Vec R) (t : R) : Vec R := fun i => x i + t * v i

def Symmetric (n : Nat) (A : Mat R) : Prop := ∀ i < n, ∀ j < n, A i j = A j i

end Kenian
