#!/usr/bin/env bash
# Builds and audits the proofs, and checks that the values which the tests read are current.
# With --write it renews those values. Needs `lake` and `lean` on the PATH.
set -euo pipefail
cd "$(dirname "$0")"

fail() {
  echo "error: $1" >&2
  exit 1
}

[[ $# == 0 || $* == --write ]] || fail "usage: check.sh [--write]"

version=$(sed 's/.*:v//' lean-toolchain)
[[ $(lean --version 2>/dev/null) == *"version $version,"* ]] ||
  fail "Lean $version is not on the PATH. Install it with
  micromamba create -y -p DIR -c conda-forge lean4=$version
and put DIR/bin on the PATH."

mapfile -t sources < <(find . -name .lake -prune -o -name '*.lean' -print | sort)

# Lean checks such a declaration and then forgets it, so the audit would never see it.
if grep -Hnw example "${sources[@]}"; then
  fail "the audit cannot see an 'example'; make it a named theorem"
fi

lake build --wfail

# Every file is imported, so one that the build has left out is an error here.
mapfile -t modules < <(printf '%s\n' "${sources[@]}" | sed 's|^\./||; s|\.lean$||; s|/|.|g')
{
  printf 'import %s\n' "${modules[@]}"
  echo "#eval Kenian.audit [$(printf '`%s,' "${modules[@]}")]"
  echo '#eval IO.FS.writeFile ".lake/values.json" Kenian.Values.document'
} | lake env lean --stdin

values=../tests/proofs/values.json
if [[ $# == 1 ]]; then
  cp .lake/values.json "$values"
fi
diff "$values" .lake/values.json ||
  fail "tests/proofs/values.json is out of date; renew it with lean/check.sh --write"

# The kernel goes over everything again, in case a file has switched its checks off.
lake env leanchecker "${modules[@]}" || fail "the kernel rejects a compiled module"
