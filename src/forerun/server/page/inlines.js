// Markdown within a block, in one pass. What is never closed stays as text.

const MOST_OPEN = 16; // bounds both the nesting and the search for an opener

const SIGN = /\\[!-\/:-@\[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?=https?:|mailto:)|\bhttps?:\/\//g;
const LETTER = /[\p{L}\p{N}]/u;
const TARGET = /\(((?:[^\s()]|\([^\s()]*\)){1,2000})(?: +"[^"\n]*")?\)/y;
const ANGLED = /<([^\s<>]+)>/y;
const BARE = /(?:[^\s<>()`*]|\([^\s<>()]*\)){1,2000}/y;

function parseInlines(source) {
  return new Inlines(source).parse();
}

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}

function safeAddress(address) {
  try {
    const url = new URL(address);
    return ["http:", "https:", "mailto:"].includes(url.protocol) ? url.href : null;
  } catch {
    return null;
  }
}

function link(children, href) {
  const apart = { target: "_blank", rel: "noopener noreferrer" };
  return element("a", children, { href, title: href, ...apart });
}

class Inlines {
  constructor(source) {
    this.source = source;
    this.text = source.text;
    this.parts = []; // nodes and Marked text
    this.taken = 0; // how much of the source they cover
    this.open = []; // each with its sign, and its place in `parts`
    this.ticks = new Map(); // where the runs of each length are, last first
    for (const run of [...this.text.matchAll(/`+/g)].reverse()) {
      if (!this.ticks.has(run[0])) this.ticks.set(run[0], []);
      this.ticks.get(run[0]).push(run.index);
    }
  }

  parse() {
    for (let at = 0, found; (found = matchAt(SIGN, this.text, at)); ) {
      const [sign, from] = [found[0], found.index];
      const to = from + sign.length;
      if (sign[0] === "\\") this.put(this.source.slice(from + 1, to), from, to);
      else if (sign[0] === "`") this.code(sign, from, to);
      else if ("*_~".includes(sign[0])) this.emphasis(sign[0], from, to);
      else if (sign.endsWith("[")) this.begin("[", from, to);
      else if (sign === "]") this.endLink(from);
      else if (this.lastOpen("[") < 0) this.address(from);
      at = Math.max(to, this.taken);
    }
    this.take(this.text.length);
    return this.parts;
  }

  take(from, to = from) {
    if (from > this.taken) this.parts.push(this.source.slice(this.taken, from));
    this.taken = to;
  }

  put(part, from, to) {
    this.take(from, to);
    this.parts.push(part);
  }

  begin(sign, from, to) {
    this.put(this.source.slice(from, to), from, to);
    if (this.open.push({ sign, place: this.parts.length - 1 }) > MOST_OPEN) this.open.shift();
  }

  lastOpen(sign) {
    return this.open.findLastIndex((opener) => opener.sign === sign);
  }

  code(sign, from, to) {
    const runs = this.ticks.get(sign) ?? [];
    while (runs.at(-1) < to) runs.pop();
    if (!runs.length) return;
    const end = runs.pop();
    const padded = end - to > 2 && this.text[to] === " " && this.text[end - 1] === " " ? 1 : 0;
    const code = this.source.slice(to + padded, end - padded);
    this.put(element("code", [code]), from, end + sign.length);
  }

  emphasis(sign, from, to) {
    if (sign === "~" ? to - from !== 2 : to - from > 3) return;
    const [before, after] = [this.text[from - 1] ?? " ", this.text[to] ?? " "];
    // A lone star within a word is far more often a product, and an underscore a name.
    const needsEdge = sign === "_" || to - from === 1;
    const isEdge = (inner, outer) => /\S/.test(inner) && !(needsEdge && LETTER.test(outer));
    const onlyOpens = /[(\[]/.test(before) && LETTER.test(after);
    while (from < to && isEdge(before, after) && !onlyOpens && this.lastOpen(sign) >= 0) {
      this.open.length = this.lastOpen(sign) + 1;
      const { place } = this.open.at(-1);
      const width = Math.min(2, to - from, this.parts[place].text.length);
      this.take(from, from + width);
      const tag = sign === "~" ? "del" : width === 2 ? "strong" : "em";
      this.parts.push(element(tag, this.parts.splice(place + 1)));
      this.parts[place] = this.parts[place].slice(width);
      if (!this.parts[place].text) this.open.pop();
      from += width;
    }
    if (from < to && isEdge(after, before)) this.begin(sign, from, to);
  }

  // An image becomes a link too, so that a reply cannot make the browser fetch anything.
  endLink(from) {
    const index = this.lastOpen("[");
    if (index < 0) return;
    const [{ place }] = this.open.splice(index, 1);
    const target = matchAt(TARGET, this.text, from + 1);
    const href = target && safeAddress(target[1]);
    if (!href) return;
    this.take(from, from + 1 + target[0].length);
    const label = this.parts.splice(place).slice(1);
    this.parts.push(link(label.length ? label : [href], href));
    this.open = this.open.slice(0, index).filter((opener) => opener.sign !== "[");
  }

  address(from) {
    const angle = this.text[from] === "<" ? 1 : 0;
    const found = matchAt(angle ? ANGLED : BARE, this.text, from);
    if (!found) return;
    let end = from + found[0].length - angle;
    while (!angle && ".,:;!?'\"_~".includes(this.text[end - 1])) end--;
    const label = this.source.slice(from + angle, end);
    const href = safeAddress(label.text);
    this.put(href ? link([label], href) : this.source.slice(from, end + angle), from, end + angle);
  }
}
