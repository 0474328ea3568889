// The model: any server with an OpenAI-compatible API, or a script if none is configured.

import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { scriptedModel } from "./scripted-model.js";

const { MODEL_URL, MODEL_NAME, MODEL_API_KEY } = process.env;
if (!MODEL_URL !== !MODEL_NAME) {
  console.error("For a real model, set both MODEL_URL and MODEL_NAME.");
  process.exit(1);
}

export const model = MODEL_URL
  ? createOpenAICompatible({ name: "model", baseURL: MODEL_URL, apiKey: MODEL_API_KEY })(MODEL_NAME)
  : scriptedModel;
