import Proofs.OrderedField

/-! Means over shards, weighted by their counted targets, give the mean over the whole batch. -/

namespace Kenian

/-- A target's value, such as one coordinate of its slice. An ignored target has weight zero. -/
structure Target (R : Type) where
  weight : R
  value : R

abbrev Batch (R : Type) := List (Target R)

variable {R : Type} [OrderedField R]

namespace Batch

def count : Batch R → R
  | [] => 0
  | x :: rest => x.weight + count rest

def total : Batch R → R
  | [] => 0
  | x :: rest => x.weight * x.value + total rest

def mean (batch : Batch R) : R := batch.total / batch.count

theorem count_append (a b : Batch R) : count (a ++ b) = a.count + b.count := by
  induction a <;> grind [count]

theorem total_append (a b : Batch R) : total (a ++ b) = a.total + b.total := by
  induction a <;> grind [total]

theorem count_nonneg {batch : Batch R} (h : ∀ x ∈ batch, 0 ≤ x.weight) :
    0 ≤ batch.count ∧ (batch.count = 0 → batch.total = 0) := by
  induction batch with
  | nil => grind [count, total]
  | cons x rest ih =>
    have ⟨_, _⟩ := ih fun y hy => h y (.tail _ hy)
    have := h x (.head _)
    refine ⟨by grind [count], fun zero => ?_⟩
    have : x.weight = 0 ∧ count rest = 0 := by grind [count]
    grind [total]

end Batch

/-- A part of the batch, and the mean that was reported for it. -/
structure Shard (R : Type) where
  targets : Batch R
  reported : R

/-- No weight is negative, and the report is the mean. With nothing counted, it can be anything. -/
def Shard.Valid (s : Shard R) : Prop :=
  (∀ x ∈ s.targets, 0 ≤ x.weight) ∧ (s.targets.count ≠ 0 → s.reported = s.targets.mean)

def wholeBatch (shards : List (Shard R)) : Batch R := shards.flatMap (·.targets)

/-- What an all-reduce sees: each shard's report, weighted by its count. -/
def reports (shards : List (Shard R)) : Batch R := shards.map fun s => ⟨s.targets.count, s.reported⟩

/-- Takes a shard into a running mean, as probes under gradient accumulation are. -/
def absorb (running : Target R) (s : Shard R) : Target R :=
  let count := running.weight + s.targets.count
  ⟨count, running.value + s.targets.count / count * (s.reported - running.value)⟩

theorem Shard.Valid.total_eq {s : Shard R} (valid : s.Valid) :
    s.targets.count * s.reported = s.targets.total := by
  have := (Batch.count_nonneg valid.1).2
  have := valid.2
  grind [Batch.mean]

variable {shards : List (Shard R)}

theorem reports_eq (valid : ∀ s ∈ shards, s.Valid) :
    (reports shards).count = (wholeBatch shards).count
      ∧ (reports shards).total = (wholeBatch shards).total := by
  induction shards with
  | nil => exact ⟨rfl, rfl⟩
  | cons s rest ih =>
    have ih := ih fun y hy => valid y (.tail _ hy)
    simp only [reports, wholeBatch] at ih
    simp only [reports, wholeBatch, List.map_cons, List.flatMap_cons, Batch.count, Batch.total,
      Batch.count_append, Batch.total_append, (valid s (.head _)).total_eq, ih, and_self]

/-- The weighted mean of the reports is the whole batch's mean, however the batch is cut. -/
theorem shards_give_mean (valid : ∀ s ∈ shards, s.Valid) :
    (reports shards).mean = (wholeBatch shards).mean := by
  simp only [Batch.mean, reports_eq valid]

theorem foldl_absorb (valid : ∀ s ∈ shards, s.Valid) (start : Target R) (h : 0 ≤ start.weight) :
    (start.weight + (wholeBatch shards).count) * (shards.foldl absorb start).value
      = start.weight * start.value + (wholeBatch shards).total := by
  induction shards generalizing start with
  | nil => simp only [wholeBatch, List.flatMap_nil, List.foldl_nil, Batch.count, Batch.total]; grind
  | cons s rest ih =>
    have own := valid s (.head _)
    have nonneg := (Batch.count_nonneg own.1).1
    have ih := ih (fun y hy => valid y (.tail _ hy)) (absorb start s) (by grind [absorb])
    have weight : (absorb start s).weight = start.weight + s.targets.count := rfl
    have step : (absorb start s).weight * (absorb start s).value
        = start.weight * start.value + s.targets.total := by
      have : start.weight + s.targets.count = 0 → s.targets.count = 0 := by grind
      simp only [absorb, ← own.total_eq]
      clear ih weight
      grind
    rw [step, weight] at ih
    simp only [wholeBatch, List.flatMap_cons, List.foldl_cons, Batch.count_append,
      Batch.total_append] at ih ⊢
    clear step weight
    grind

/-- The running mean ends at the whole batch's mean too, if any target counts. -/
theorem running_mean_gives_mean (valid : ∀ s ∈ shards, s.Valid)
    (counted : (wholeBatch shards).count ≠ 0) :
    (shards.foldl absorb ⟨0, 0⟩).value = (wholeBatch shards).mean := by
  have := foldl_absorb valid ⟨0, 0⟩ (Std.le_refl _)
  grind [Batch.mean]

end Kenian
