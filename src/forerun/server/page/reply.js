// Shows one reply: its text, its drafters' shares, its speed, and how its replay compares.

const GUESSES = {
  ngram: "Copied from earlier in this conversation",
  suffix: "Copied from this or an earlier reply",
  recycle: "What the model favoured after these tokens before",
  primed: "What the model usually writes after these tokens",
  prediction: "Taken from the request's prediction",
  grammar: "Forced by the grammar",
  draft_model: "Guessed by a smaller model",
  mtp: "Guessed by the model's MTP head",
  eagle3: "Guessed by an EAGLE-3 head",
  dflash: "Guessed by a DFlash block drafter",
  dspark: "Guessed by a DSpark block drafter",
};

const counted = (count) => `${count.toLocaleString("en")} token${count === 1 ? "" : "s"}`;
const rateOf = ({ rate }) => (rate ? `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s` : "");
const dotted = (...parts) => parts.filter(Boolean).join(" · ");

class ReplyView {
  constructor(run) {
    this.run = run;
    this.node = document.getElementById("reply").content.firstElementChild.cloneNode(true);
    this.thinking = new MarkdownView(this.part("thinking .markdown"));
    this.content = new MarkdownView(this.part("content"));
    // Folded thinking is not drawn, as it can be most of a reply.
    this.part("thinking").addEventListener("toggle", () => this.thinking.show(run.thinking));
  }

  part(name) {
    return this.node.querySelector(`.${name}`);
  }

  show() {
    const { run } = this;
    this.part("thinking").hidden = !run.thinking.text.trim();
    if (this.part("thinking").open) this.thinking.show(run.thinking);
    this.content.show(run.content);
    this.part("speed").textContent = run.tokens ? dotted(rateOf(run), counted(run.tokens)) : "";
    const shares = [...run.byDrafter].sort(([a, x], [b, y]) => !a - !b || y - x);
    this.part("legend").replaceChildren(...shares.map((share) => this.legendEntry(...share)));
  }

  legendEntry(drafter, count) {
    const percent = Math.round((100 * count) / this.run.tokens) || "<1";
    const name = drafter ? tinted(drafter, drafter) : "not drafted";
    if (drafter) name.title = GUESSES[drafter] ?? drafter;
    return element("li", [name, ` ${percent}%`]);
  }

  finish(note) {
    this.show();
    this.node.removeAttribute("aria-busy");
    this.part("note").textContent = note;
  }

  showReplay(replay, verdict = `Replaying: ${replay.tokens} of ${counted(this.run.tokens)}`) {
    this.part("comparison").hidden = false;
    this.part("comparison").dataset.outcome = "";
    this.part("verdict").textContent = verdict;
    this.part("other").hidden = true;
    const longest = Math.max(this.run.seconds, replay.seconds) || 1;
    for (const [name, run] of [["drafted", this.run], ["plain", replay]]) {
      this.part(`${name} .bar`).style.width = `${(100 * run.seconds) / longest}%`;
      this.part(`${name} .time`).textContent = dotted(`${run.seconds.toFixed(2)} s`, rateOf(run));
    }
  }

  // Returns the verdict.
  finishReplay(replay) {
    const difference = differenceOf(this.run, replay);
    const verdict = difference ?? `Identical text. ${compareTimes(this.run, replay)}`;
    this.showReplay(replay, verdict);
    this.part("comparison").dataset.outcome = difference ? "different" : "identical";
    this.part("other").hidden = !difference;
    const whole = `${replay.thinking.text}\n\n${replay.content.text}`.trim();
    this.part("other pre").textContent = difference ? whole : "";
    return verdict;
  }
}

function differenceOf(run, replay) {
  for (const [field, name] of [["thinking", "thinking"], ["content", "text"]]) {
    const [ours, theirs] = [[...run[field].text], [...replay[field].text]];
    let at = 0;
    while (at < ours.length && ours[at] === theirs[at]) at++;
    if (at < Math.max(ours.length, theirs.length)) {
      return `The ${name} differs, from character ${at + 1}.`;
    }
  }
  return null;
}

function compareTimes(run, replay) {
  if (!run.rate) return "The reply came too quickly to time.";
  if (run.byDrafter.get(null) === run.tokens) return "No draft was kept, so none saved time.";
  const ratio = replay.seconds / run.seconds;
  if (ratio <= 1) return "It was not slower with no drafts.";
  if (ratio < 1.05) return "It took about as long with no drafts.";
  return `It took ${ratio.toFixed(1)}× as long with no drafts.`;
}
