#!/usr/bin/env bash
# Plants one fault at a time in a copy of the proofs, and requires that check.sh fails and names it.
set -euo pipefail
source=$(cd "$(dirname "$0")" && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

mkdir -p "$copy/tests/proofs"
cp -a "$source" "$copy/lean"
cp "$source/../tests/proofs/values.json" "$copy/tests/proofs"
cd "$copy/lean"
./check.sh > /dev/null

# Arguments: the fault, the message that it must cause, a file, and the lines to add to that file.
plant() {
  local fault=$1 message=$2 file=$3 output
  shift 3
  mkdir -p "$(dirname "$file")"
  printf '%s\n' "$@" >> "$file"
  if output=$(./check.sh 2>&1); then
    echo "error: check.sh accepted $fault" >&2
    exit 1
  elif [[ $output != *"$message"* ]]; then
    printf 'error: %s did not cause "%s", but\n%s\n' "$fault" "$message" "$output" >&2
    exit 1
  fi
  echo "refused: $fault"
  rm "$file"
  [[ ! -e $source/$file ]] || cp "$source/$file" "$file"
}

new=Proofs/New/Planted.lean
quiet='set_option warn.sorry false in'

plant 'sorry' 'declaration uses `sorry`' $new \
  'theorem planted : 1 = 2 := sorry'
plant 'sorry with its warning off, in an existing file' 'axiom sorryAx' Values/Export.lean \
  "$quiet" 'private def planted : Nat := by admit'
plant 'sorry in a private part of a module' 'axiom sorryAx' $new \
  'module' "$quiet" 'private theorem planted : 1 = 2 := sorry'
plant 'an axiom that nothing uses' 'rests on the axiom planted' $new \
  'axiom planted : 1 = 2'
plant 'native_decide' 'planted rests on the axiom' $new \
  'theorem planted : 2 + 2 = 4 := by native_decide'
plant 'native_decide in an example' "cannot see an 'example'" $new \
  'example : 2 + 2 = 4 := by native_decide'
plant 'a file outside the build' "unknown module prefix 'Planted'" Planted.lean \
  'axiom planted : 1 = 2'
plant 'a definition that runs other code' 'other code than its definition' $new \
  'def one := 1' '@[implemented_by one] def two := 2'
plant 'a stale value' 'out of date' ../tests/proofs/values.json \
  '{}'
plant 'a proof that skips the kernel' 'the kernel rejects' $new \
  'set_option debug.skipKernelTC true in' 'theorem planted : 1 = 2 := by decide +kernel'
