#!/usr/bin/env bash
# The GPU tests and benchmarks: gpu.sh [PART...]. Each part is stopped after 8 minutes.
# They need 80 GB of GPU memory, and Multi30k, SciTLDR and WikiText-2.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
benchmarks=experiments/benchmarks
parts=(tests pretraining large variants study pairs decoding)
export OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1

run_part() {
  set -e
  case $1 in
    tests) $python -m pytest -q -m gpu -n 12 --dist worksteal ;;
    pretraining)
      for arch in decoder-only prefix enc-dec; do
        $python $benchmarks/throughput.py P --archs $arch
      done ;;
    large) $python $benchmarks/throughput.py P:large --archs decoder-only --sides archlab ;;
    variants) $python $benchmarks/throughput.py V:base --archs decoder-only ;;
    study) $python $benchmarks/study_time.py --steps 300 --parallel auto 9 ;;
    pairs) $python $benchmarks/throughput.py A:base B:base --repeats 2 ;;
    decoding)
      runs=$(mktemp -d)
      trap 'rm -r "$runs"' EXIT
      $python -m archlab.train -m arch=enc-dec,decoder-only,prefix data=multi30k size=small \
        tokenizer.vocab_size=8000 trainer.max_steps=500 launcher.parallel=3 out="$runs"
      $python $benchmarks/decoding.py "$runs"/* --repeats 2 ;;
    *) echo "Unknown part $1. Choose from: $2." >&2; exit 2 ;;
  esac
}

export -f run_part
export python benchmarks
exit_code=0
for part in "${@:-${parts[@]}}"; do
  timeout 480 bash -c 'run_part "$@"' _ "$part" "${parts[*]}" || exit_code=1
done
exit $exit_code
