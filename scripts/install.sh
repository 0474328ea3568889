#!/usr/bin/env bash
# Installs the programs that a make target needs, if they are missing.
# Debian's packages go on the system. The rest go in a cache folder that the tests look in,
# but for the npm packages of the example and of the JavaScript client, which go in their own folders.
set -euo pipefail

tools=${RELAY_TEST_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/acp-relay-tools}
PATH=$PATH:/usr/sbin

debian() {
  if ! command -v apt-get >/dev/null; then
    echo "Please install: $*" >&2
    exit 1
  fi
  local missing=() sudo=()
  for package; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

conda() {
  local name=$1
  shift
  [ -e "$tools/$name/done" ] && return 0
  if ! command -v micromamba >/dev/null; then
    echo "Please install micromamba, which fetches these from conda-forge: $*" >&2
    exit 1
  fi
  echo "Installing $*"
  rm -rf "${tools:?}/$name"
  micromamba create --yes --quiet --prefix "$tools/$name" --channel conda-forge "$@" >/dev/null
  touch "$tools/$name/done"
}

redis() {
  command -v redis-server >/dev/null || command -v valkey-server >/dev/null || debian redis-server
}

npm_project() {
  local folder
  folder=$(dirname "$0")/../$1
  command -v npm >/dev/null || debian nodejs npm
  cmp -s "$folder/package-lock.json" "$folder/node_modules/.installed" && return 0
  echo "Installing the npm packages of $1"
  (cd "$folder" && npm ci --loglevel=error --ignore-scripts --prefer-offline --no-audit --no-fund >/dev/null)
  cp "$folder/package-lock.json" "$folder/node_modules/.installed"
}

example() { npm_project examples/webchat; }
bundler() { npm_project relay/server/web; }

npm_packages() {
  local folder=$tools/$1
  shift
  [ "$(cat "$folder/done" 2>/dev/null)" = "$*" ] && return 0
  npm install --silent --no-audit --no-fund --prefix "$folder" "$@"
  echo "$*" >"$folder/done"
}

# The official clients of the AI SDK and of AG-UI are among these.
node_tools() {
  command -v npm >/dev/null || debian nodejs npm
  npm_packages npm @agentclientprotocol/sdk@1.9.0 zod@4 typescript@5 redis@5 @ag-ui/client@1.0.5 \
    ai@7.0.187 ai6@npm:ai@6.0.347 @ai-sdk/react@4.0.192 react@19 react-dom@19 esbuild@0.25 acpx@0.19.1 \
    puppeteer-core@26.3.0
}

# CopilotKit and assistant-ui, with none of their peers and widgets. One install script would report the install.
chat_kits() {
  npm_packages chat-kits --ignore-scripts --legacy-peer-deps \
    @copilotkit/runtime@1.85.0 @copilotkit/core@1.85.0 @ag-ui/client@1.0.5 jose@6 \
    @assistant-ui/react-ag-ui@0.1.0 @assistant-ui/react-ai-sdk@1.4.24 @assistant-ui/ai-sdk@0.0.19 \
    @assistant-ui/core@0.3.37 @assistant-ui/store@0.3.24 @assistant-ui/tap@0.9.26 \
    ai@7.0.187 react@19 react-test-renderer@19
}

openai_sdks() { npm_packages openai --ignore-scripts openai@7.82.1 @openai/agents@0.20.0 zod@4; }

system_tools() {
  redis
  debian curl git jq openssl haproxy nginx-light libnginx-mod-nchan prometheus chromium firefox-esr
  command -v npm >/dev/null || debian nodejs npm
  { chat_kits && openai_sdks; } &
  local kits=$!
  node_tools
  example
  bundler
  wait $kits
}

python_agents() {
  [ -x "$tools/fast-agent/bin/fast-agent" ] || "$tools/fast-agent/bin/python" -m pip install --quiet fast-agent-mcp
  if [ ! -e "$tools/langgraph/done" ]; then
    "$tools/fast-agent/bin/python" -m venv "$tools/langgraph"
    "$tools/langgraph/bin/pip" install --quiet 'ag-ui-langgraph[fastapi]==0.0.47' uvicorn
    touch "$tools/langgraph/done"
  fi
}

# The peers of the benchmarks. On a Python older than 3.12, pip would take an old Aegra in silence.
chat_peers() {
  conda node22 nodejs=22
  PATH=$tools/node22/bin:$PATH npm_packages resumable-stream --ignore-scripts resumable-stream@2.2.13 redis@5
  conda postgres postgresql pgvector
  conda aegra python=3.12 pip
  [ -e "$tools/aegra/installed" ] && return 0
  echo "Installing Aegra"
  "$tools/aegra/bin/python" -m pip install --quiet aegra-api==0.11.0 uvloop httptools
  touch "$tools/aegra/installed"
}

small_model() {
  [ -e "$tools/smollm2/done" ] && return 0
  echo "Downloading SmolLM2-135M-Instruct"
  "${PYTHON:-python3}" -m venv "$tools/huggingface"
  "$tools/huggingface/bin/pip" install --quiet huggingface_hub
  HF_HUB_DISABLE_TELEMETRY=1 "$tools/huggingface/bin/hf" download HuggingFaceTB/SmolLM2-135M-Instruct \
    config.json model.safetensors tokenizer.json tokenizer_config.json special_tokens_map.json \
    --local-dir "$tools/smollm2" >/dev/null
  touch "$tools/smollm2/done"
}

case $1 in
  venv) "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null || debian python3 python3-venv ;;
  redis) redis ;;
  example) example ;;
  bundler) bundler ;;
  chaos) redis && node_tools && { command -v haproxy >/dev/null || debian haproxy; } && conda minio minio-server ;;
  bench) redis && debian nginx-light libnginx-mod-nchan && conda minio minio-server && chat_peers ;;
  coding-agent)
    redis && debian git && conda node22 nodejs=22
    PATH=$tools/node22/bin:$PATH npm install --silent --prefix "$tools/coding-agent" \
      @agentclientprotocol/claude-agent-acp@0.49.0
    ;;
  real-model)
    redis && debian chromium
    conda ollama 'ollama=0.24.0=cpu*'
    conda llama.cpp 'llama.cpp=9222=cpu*'
    small_model
    ;;
  tools) # side by side, since each waits mostly for downloads
    system_tools &
    system=$!
    conda fast-agent python=3.13 pip
    python_agents &
    agents=$!
    conda kubernetes kubernetes-helm kubernetes-server kubernetes-client etcd docker-compose
    conda redis8 'redis-server>=8'
    conda redis6 'redis-server=6.2'
    conda valkey valkey-server
    conda minio minio-server
    conda node22 nodejs=22
    wait $system
    wait $agents
    ;;
esac
