// Draws Markdown as it grows. Nothing here is parsed as HTML.

const DRAW = {
  paragraph: ({ text }) => element("p", parseInlines(text)),
  heading: ({ level, text }) => element(`h${Math.min(level + 1, 6)}`, parseInlines(text)),
  code: ({ text }) => element("pre", [element("code", [text])]),
  rule: () => element("hr"),
  quote: ({ blocks }) => element("blockquote", blocks.map(drawBlock)),
  list({ start, items }) {
    const drawn = items.map((blocks) => element("li", blocks.map(drawBlock)));
    return start ? element("ol", drawn, { start }) : element("ul", drawn);
  },
  table({ columns, head, rows }) {
    const row = (tag, cells) => {
      const cell = (text, at) => element(tag, parseInlines(text), { className: columns[at] ?? "" });
      return element("tr", cells.map(cell));
    };
    const body = rows.map((cells) => row("td", cells));
    const table = element("table", [element("thead", [row("th", head)]), element("tbody", body)]);
    return element("div", [table], { className: "wide" });
  },
};

function drawBlock(block) {
  return DRAW[block.kind](block);
}

class MarkdownView {
  constructor(node) {
    this.node = node;
    this.drawn = []; // for each child, where its block ended
    this.length = 0;
  }

  // The text only grows, so blocks that end where they did are kept, with any selection in them.
  show(source) {
    if (source.text.length === this.length) return;
    this.length = source.text.length;
    const lines = source.lines();
    const blocks = parseBlocks(lines);
    const ends = blocks.map(({ end }) => `${end}:${lines[end - 1].text.length}`);
    let kept = 0;
    while (kept < ends.length && ends[kept] === this.drawn[kept]) kept++;
    for (let left = this.drawn.length; left > kept; left--) this.node.lastChild.remove();
    for (const block of blocks.slice(kept)) this.node.append(drawBlock(block));
    this.drawn = ends;
  }
}
