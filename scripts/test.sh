#!/bin/sh
# Installs what the tests need, builds, and runs one set of vitest's projects:
#   test.sh quick|long|guest|cluster|chaos|all [vitest's arguments]
set -eu
cd "$(dirname "$0")/.."
suite=$1
shift
sh scripts/setup.sh test
npm run build
case $suite in quick | all) npm run lint && npm run typecheck || exit 1 ;; esac
case $suite in
  quick) exec npx vitest run --project unit --project lab --project smoke "$@" ;;
  all) exec npx vitest run "$@" ;;
  *) exec npx vitest run --project "$suite" "$@" ;;
esac
