// Finds Markdown's blocks in lines of Marked text. A line is read once for each level of nesting.

const DEEPEST = 16; // markers further in are text

const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]*)(?:[-+*]|(\d{1,9})[.)])(?: {1,4}(?! )|[ \t]|$)/;

const isBlank = (line) => !line.text.trim();
const isRule = (line) => /^(?:---+|\*\*\*+|___+)$/.test(line.text.replace(/[ \t]/g, ""));
const itemOf = (line) => (isRule(line) ? null : ITEM.exec(line.text));
const indentOf = (line) => /^[ \t]*/.exec(line.text)[0].replaceAll("\t", "    ").length;

// Each block has a `kind`, and `end`, the first line after it.
function parseBlocks(lines, depth = 0) {
  const readers = [readFence, readIndented, readHeading, readRule];
  if (depth < DEEPEST) readers.push(readQuote, readList);
  readers.push(readTable, readParagraph);
  const blocks = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    let block;
    readers.some((read) => (block = read(lines, at, depth)));
    blocks.push(block);
    at = block.end;
  }
  return blocks;
}

// The first line from `at` on that fails the test.
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function outdent(line, columns) {
  let at = 0;
  for (; columns > 0 && /[ \t]/.test(line.text[at] ?? ""); at++) {
    columns -= line.text[at] === "\t" ? 4 : 1;
  }
  return line.slice(at);
}

function continuesText(line) {
  const opens = [FENCE, HEADING, QUOTE, ITEM].some((start) => start.test(line.text));
  return !opens && !isBlank(line) && !isRule(line);
}

function readFence(lines, at) {
  const fence = FENCE.exec(lines[at].text)?.[1];
  if (!fence) return null;
  const indent = indentOf(lines[at]);
  const closes = (line) =>
    line.text.trim().startsWith(fence) &&
    /^(?:`+|~+)$/.test(line.text.trim()) &&
    indentOf(line) < indent + 4;
  const last = skip(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, last).map((line) => outdent(line, indent));
  return { kind: "code", text: Marked.join(code), end: Math.min(last + 1, lines.length) };
}

function readIndented(lines, at) {
  if (indentOf(lines[at]) < 4) return null;
  let end = skip(lines, at, (line) => isBlank(line) || indentOf(line) >= 4);
  while (isBlank(lines[end - 1])) end--;
  const code = lines.slice(at, end).map((line) => outdent(line, 4));
  return { kind: "code", text: Marked.join(code), end };
}

function readHeading(lines, at) {
  const found = HEADING.exec(lines[at].text);
  if (!found) return null;
  const text = lines[at].slice(found[0].length).trim();
  const title = text.slice(0, / #+$/.exec(text.text)?.index);
  return { kind: "heading", level: found[1].length, text: title, end: at + 1 };
}

function readRule(lines, at) {
  return isRule(lines[at]) ? { kind: "rule", end: at + 1 } : null;
}

function readQuote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line.text));
  if (end === at) return null;
  const inner = lines.slice(at, end).map((line) => line.slice(QUOTE.exec(line.text)[0].length));
  return { kind: "quote", blocks: parseBlocks(inner, depth + 1), end };
}

function readList(lines, at, depth) {
  const first = itemOf(lines[at]);
  if (!first) return null;
  const list = { kind: "list", start: first[2], items: [], end: at };
  while (at < lines.length) {
    const item = itemOf(lines[at]);
    if (!item || !item[2] !== !list.start) break;
    // Two spaces are enough under any marker, since models often indent less than they should.
    const least = indentOf(lines[at]) + 2;
    const width = indentOf(lines[at]) + item[0].length - item[1].length;
    const belongs = (line, index) =>
      isBlank(line) ||
      indentOf(line) >= least ||
      (continuesText(line) && !isBlank(lines[index - 1]) && !FENCE.test(lines[index - 1].text));
    list.end = skip(lines, at + 1, belongs);
    const under = lines.slice(at + 1, list.end);
    const indents = under.filter((line) => !isBlank(line)).map(indentOf);
    const margin = indents.reduce((a, b) => (b < least ? a : Math.min(a, b)), width);
    const rest = under.map((line) => outdent(line, margin));
    list.items.push(parseBlocks([lines[at].slice(item[0].length), ...rest], depth + 1));
    at = list.end;
  }
  return list;
}

function cellsOf(line) {
  const row = line.trim();
  const cells = [];
  let from = row.text.startsWith("|") ? 1 : 0;
  for (let at = from; at < row.text.length; at++) {
    if (row.text[at] === "\\") at++;
    else if (row.text[at] === "|") {
      cells.push(row.slice(from, at).trim());
      from = at + 1;
    }
  }
  if (from < row.text.length) cells.push(row.slice(from).trim());
  return cells;
}

// How the columns are aligned, if a table starts here.
function columnsAt(lines, at) {
  if (!lines[at].text.includes("|") || !lines[at + 1]?.text.includes("|")) return null;
  const dashes = cellsOf(lines[at + 1]).map((cell) => /^(:?)-+(:?)$/.exec(cell.text));
  if (!dashes.length || dashes.includes(null)) return null;
  if (dashes.length !== cellsOf(lines[at]).length) return null;
  return dashes.map(([, left, right]) => (right ? (left ? "center" : "right") : "left"));
}

function readTable(lines, at) {
  const columns = columnsAt(lines, at);
  if (!columns) return null;
  const end = skip(lines, at + 2, (line) => line.text.includes("|") && continuesText(line));
  const rows = lines.slice(at + 2, end).map(cellsOf);
  return { kind: "table", columns, head: cellsOf(lines[at]), rows, end };
}

function readParagraph(lines, at) {
  const underline = (line) => /^(?:===+|---+)$/.exec(line?.text.trim() ?? "")?.[0];
  const goesOn = (line, index) =>
    continuesText(line) && !underline(line) && !columnsAt(lines, index);
  const end = skip(lines, at + 1, goesOn);
  // Later lines keep their indentation, since models often write code with no fence.
  const text = Marked.join(lines.slice(at, end)).trim();
  const under = underline(lines[end]);
  if (under) return { kind: "heading", level: under[0] === "=" ? 1 : 2, text, end: end + 1 };
  return { kind: "paragraph", text, end };
}
