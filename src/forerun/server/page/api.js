// The server's API, and the key.

class ApiError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }
}

// A browser that blocks storage throws, and then the key lasts until a reload.
const apiKey = {
  name: `forerun-key:${location.pathname}`,
  value: "",
  load() {
    try {
      this.value = sessionStorage.getItem(this.name) ?? "";
    } catch {}
  },
  save(value) {
    this.value = value;
    try {
      if (value) sessionStorage.setItem(this.name, value);
      else sessionStorage.removeItem(this.name);
    } catch {}
  },
};

async function call(path, body, signal) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  // A header holds bytes, and the server compares them as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey.value));
  if (key) headers.Authorization = `Bearer ${key}`;
  // Beneath the page, even if a proxy's prefix was typed without its last slash.
  const url = location.origin + location.pathname.replace(/\/?$/, "/") + path;
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(url, request).catch(() => {
    throw new ApiError("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, response.status, error?.code);
}

async function fetchModel() {
  return (await (await call("v1/models")).json()).data[0];
}

// Yields each chunk of a reply.
async function* streamChat(body, signal) {
  const fields = { stream: true, return_token_drafters: true };
  const response = await call("v1/chat/completions", { ...body, ...fields }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ; ) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new ApiError("The connection to the server was lost before the reply ended.");
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((it) => it.startsWith("data:"))) {
        if (line.slice(5).trim() === "[DONE]") return;
        const chunk = JSON.parse(line.slice(5));
        if (chunk.error) throw new ApiError(chunk.error.message, 0, chunk.error.code);
        yield chunk;
      }
    }
  } finally {
    reader.cancel().catch(() => {}); // so the server stops too
  }
}

// One generation, timed from its first token to its last, since a replay's prompt is cached.
class Run {
  thinking = new Marked();
  content = new Marked();
  tokens = 0;
  byDrafter = new Map();
  seconds = 0;
  finishReason = null;

  constructor(body) {
    this.body = body;
  }

  get rate() {
    return this.seconds >= 0.02 ? (this.tokens - 1) / this.seconds : null; // less is one burst
  }

  async read(signal, onToken, limit = Infinity) {
    let first;
    for await (const { choices } of streamChat(this.body, signal)) {
      const [{ delta, finish_reason, token_drafters }] = choices;
      const drafters = token_drafters ?? [];
      this.thinking = this.thinking.plus(Marked.of(delta.reasoning_content ?? "", drafters[0]));
      this.content = this.content.plus(Marked.of(delta.content ?? "", drafters[0]));
      this.finishReason = finish_reason ?? this.finishReason;
      for (const drafter of drafters) {
        const now = performance.now();
        first ??= now;
        this.seconds = (now - first) / 1000;
        this.tokens++;
        this.byDrafter.set(drafter, (this.byDrafter.get(drafter) ?? 0) + 1);
      }
      onToken();
      if (this.tokens >= limit) return;
    }
  }
}
