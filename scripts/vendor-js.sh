#!/usr/bin/env bash
# Copies the JavaScript libraries that the client and the viewer use out of npm, with their licences.
# To upgrade one, change its version here and run this.
set -euo pipefail

packages=(eventsource-parser@3.1.1 markdown-it@15.0.3 diff@10.0.1)

web=$(cd "$(dirname "$0")/../relay/server/web" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
npm install --silent --ignore-scripts --prefix "$work" "${packages[@]}"
cd "$work/node_modules"

# vendor FOLDER PACKAGE FILE [PACKAGES THAT THE FILE HAS BUILT IN...]
vendor() {
  local folder=$web/$1/vendor package=$2 file=$3
  shift 3
  mkdir -p "$folder"
  {
    node -p "const p = require('./$package/package.json'); \`/*! \${p.name} \${p.version}, \${p.license} licence. Copied by scripts/vendor-js.sh. */\`"
    grep -v '^//# sourceMappingURL=' "$package/$file"
  } >"$folder/$package.js"
  for name in "$package" "$@"; do
    printf '== %s ==\n\n%s\n\n' "$name" "$(cat "$name"/LICENSE*)"
  done >"$folder/$package.LICENSE.txt"
}

rm -rf "$web"/{client,viewer}/vendor
vendor client eventsource-parser dist/index.js
vendor viewer markdown-it dist/browser/markdown-it.esm.min.mjs entities linkify-it mdurl punycode.js uc.micro
vendor viewer diff dist/diff.min.js
