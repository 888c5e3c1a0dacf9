// Text that remembers its drafters, and how it becomes nodes.

const DRAFTERS = [null]; // a mark is a place in this list

// `marks` has one character for each of `text`, so cutting up Markdown keeps its colours.
class Marked {
  constructor(text = "", marks = "") {
    this.text = text;
    this.marks = marks;
  }

  static of(text, drafter = null) {
    if (!DRAFTERS.includes(drafter)) DRAFTERS.push(drafter);
    return new Marked(text, String.fromCharCode(DRAFTERS.indexOf(drafter)).repeat(text.length));
  }

  static join(lines) {
    const [texts, marks] = [lines.map((it) => it.text), lines.map((it) => it.marks)];
    return new Marked(texts.join("\n"), marks.join("\0"));
  }

  plus(other) {
    return new Marked(this.text + other.text, this.marks + other.marks);
  }

  slice(from, to) {
    return new Marked(this.text.slice(from, to), this.marks.slice(from, to));
  }

  trim() {
    return this.slice(this.text.length - this.text.trimStart().length, this.text.trimEnd().length);
  }

  lines() {
    let next = 0;
    return this.text.split("\n").map((line) => {
      const from = next;
      next += line.length + 1;
      return this.slice(from, next - (line.endsWith("\r") ? 2 : 1));
    });
  }
}

// Children are nodes, strings or Marked text, in a list because there may be too many to spread.
function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) {
    if (child instanceof Marked) appendMarked(node, child);
    else node.append(child);
  }
  return node;
}

function appendMarked(parent, { text, marks }) {
  for (let from = 0, to = 0; from < text.length; from = to) {
    while (marks[to] === marks[from]) to++;
    const [run, drafter] = [text.slice(from, to), DRAFTERS[marks.charCodeAt(from)]];
    parent.append(drafter ? tinted(run, drafter) : run);
  }
}

function tinted(text, drafter) {
  const span = element("span", [text], { title: drafter }); // for those who cannot tell the colours
  span.dataset.drafter = drafter;
  return span;
}
