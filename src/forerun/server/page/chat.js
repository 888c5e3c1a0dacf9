// The conversation and its controls.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((it) => [it.id, it]));

let messages = [];
let lastReply = null;
let working = null; // the AbortController of a reply or a replay

// Runs `change`, and keeps the end in view unless the reader has scrolled away from it.
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = ui.scroller;
  change();
  if (scrollHeight - scrollTop - clientHeight < 48) scrollToEnd();
}

function scrollToEnd() {
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
}

// Returns "done", "stopped", "failed", or "gone" after a new chat.
async function perform(run, draw, limit) {
  const controller = new AbortController();
  let [timer, pause] = [null, 0];
  // Drawing gets a tenth of the time at most, or it would delay the tokens that are being timed.
  const drawSoon = () => {
    timer ??= setTimeout(() => {
      const start = performance.now();
      following(draw);
      [timer, pause] = [null, Math.max(50, 9 * (performance.now() - start))];
    }, pause);
  };
  setWorking(controller);
  showError("");
  try {
    await run.read(controller.signal, drawSoon, limit);
    return working === controller ? "done" : "gone";
  } catch (error) {
    if (working !== controller) return "gone";
    if (controller.signal.aborted) return "stopped";
    report(error);
    return "failed";
  } finally {
    clearTimeout(timer);
    if (working === controller) setWorking(null);
  }
}

function setWorking(controller) {
  working = controller;
  ui.send.textContent = working ? "Stop" : "Send"; // one button, so that it keeps the focus
  ui.send.classList.toggle("primary", !working);
  ui.replay.setAttribute("aria-disabled", Boolean(working));
}

async function send(text) {
  const asked = [...messages, { role: "user", content: text }];
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  const temperature = ui.temperature.value ? Number(ui.temperature.value) : undefined;
  const run = new Run({ messages: asked, seed, temperature });
  const view = new ReplyView(run);
  const question = element("article", [text], { className: "question" });
  question.setAttribute("aria-label", "You");
  ui.replay.hidden = true;
  ui.turns.append(question, view.node);
  setPrompt("");
  scrollToEnd();
  ui.status.textContent = "Replying.";
  if (!ui.model.textContent) connect();

  const outcome = await perform(run, () => view.show());
  if (outcome === "gone") return;
  if (!run.tokens) {
    question.remove();
    view.node.remove();
    setPrompt([text, ui.prompt.value].filter(Boolean).join("\n"));
    ui.replay.hidden = !lastReply;
    ui.status.textContent = "There was no reply. Your message is back in the box.";
    return;
  }
  messages = [...asked, { role: "assistant", content: run.content.text }];
  lastReply = view;
  const cut = run.finishReason === "length" ? "Cut off at the length limit." : "";
  const note = { stopped: "Stopped.", failed: "Interrupted." }[outcome] ?? cut;
  following(() => {
    view.finish(note);
    view.part("facts").append(ui.replay);
    ui.replay.hidden = false;
  });
  ui.status.textContent = `${note || "Reply finished."} ${view.part("speed").textContent}`;
}

async function replay() {
  const view = lastReply;
  const run = new Run({ ...view.run.body, speculate: false });
  // Not `max_tokens`, at which the server would release text that the stopped reply held back.
  const limit = view.run.finishReason ? Infinity : view.run.tokens;
  const draw = () => view.showReplay(run);
  following(draw);
  ui.status.textContent = "Replaying with no drafts.";
  const outcome = await perform(run, draw, limit);
  if (outcome === "gone") return;
  following(() => {
    view.part("comparison").hidden = outcome !== "done";
    ui.status.textContent = outcome === "done" ? view.finishReplay(run) : "The replay ended early.";
  });
}

function newChat() {
  working?.abort();
  setWorking(null);
  [messages, lastReply] = [[], null];
  ui.turns.replaceChildren();
  showError("");
  ui.status.textContent = "New chat.";
  (ui.unlock.hidden ? ui.prompt : ui.key).focus();
}

function setPrompt(text) {
  ui.prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  following(() => {
    ui.prompt.style.height = "auto";
    ui.prompt.style.height = `${ui.prompt.scrollHeight}px`;
  });
}

function showError(message) {
  following(() => (ui.error.textContent = message));
}

function report(error) {
  if (error.status === 401) {
    if (apiKey.value) showError("The server refused that key.");
    apiKey.save("");
    return askForKey(true);
  }
  const said = error.message;
  if (error.code === "context_length_exceeded") {
    showError(`This does not fit the model's context. Shorten it or start a new chat. (${said})`);
  } else if (said.includes("has no chat template")) {
    showError("This model has no chat template. Serve an instruct model, or pass --chat-template.");
  } else {
    showError(said);
  }
}

function askForKey(isNeeded) {
  ui.unlock.hidden = !isNeeded;
  ui.composer.hidden = isNeeded;
  if (isNeeded) return ui.key.focus();
  fitPrompt();
  if (!isTouch()) ui.prompt.focus(); // a phone's keyboard would cover the page
}

async function connect() {
  try {
    ui.model.textContent = (await fetchModel()).id;
    document.title = `${ui.model.textContent} · Forerun`;
    askForKey(false);
  } catch (error) {
    report(error);
  }
}

function isTouch() {
  return matchMedia("(pointer: coarse)").matches;
}

ui.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (working) working.abort();
  else if (ui.prompt.value.trim()) send(ui.prompt.value);
});
ui.prompt.addEventListener("keydown", (event) => {
  // A phone has no Shift+Enter, so there Enter makes a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch()) return;
  event.preventDefault();
  if (!working) ui.composer.requestSubmit();
});
ui.prompt.addEventListener("input", fitPrompt);
ui.unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.save(ui.key.value.trim());
  ui.key.value = "";
  showError("");
  connect();
});
ui.replay.addEventListener("click", () => working || replay());
ui.fresh.addEventListener("click", newChat);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) working?.abort();
});

apiKey.load();
connect();
