// Ties instructions to the source lines that they came from. Both take one colour. Pointing at either lights
// the other, and a click keeps it lit and scrolls to it.

const BANDS = 5;

// `editor()` gives the editor, if it is open. Gives a function that repaints.
function linkLines(root, editor) {
  let [pointed, kept, version, painted] = [];
  const box = () => root.querySelector(".lk-drawing:not(.lk-stale) .lk-assembly");
  const sourceLines = () => [...root.querySelectorAll(".lk-region-source .lk-line")];
  const linesOf = ({ dataset }) => `${dataset.line} ${dataset.callers ?? ""}`.trim().split(" ").map(Number);
  const live = () => (root.matches(".lk-unbuilt, .lk-behind") ? null : box());

  function paint() {
    if (box()?.dataset.scroll !== version) [pointed, kept, version] = [undefined, undefined, box()?.dataset.scroll];
    const chosen = live() ? pointed ?? kept : undefined;
    const [rows, styles] = [[...root.querySelectorAll(".lk-assembly [data-line]")], {}];
    const lines = [...new Set(live() ? rows.map((row) => Number(row.dataset.line)) : [])].sort((a, b) => a - b);
    const bands = new Map(lines.map((line, n) => [line, n % BANDS]));
    for (const [line, band] of bands) styles[line] = { "data-band": band };
    for (const line of chosen?.lines ?? []) styles[line] = { ...styles[line], "data-linked": "" };
    const mark = (element, style = {}) => {
      for (const name of ["data-band", "data-linked"])
        if (style[name] === undefined) element.removeAttribute(name);
        else if (element.getAttribute(name) !== String(style[name])) element.setAttribute(name, style[name]);
    };
    for (const row of rows) {
      const linked = chosen && linesOf(row).includes(chosen.lines[0]) ? "" : undefined;
      mark(row, { "data-band": bands.get(Number(row.dataset.line)), "data-linked": linked });
    }
    if (lines.length || painted) sourceLines().forEach((line, n) => mark(line, styles[n + 1]));
    painted = lines.length > 0;
    editor()?.style(styles);
  }

  function under(target) {
    const row = target.closest(".lk-assembly [data-line]");
    if (row) return { lines: linesOf(row), inSource: false };
    const line = target.closest(".lk-region-source .lk-line");
    const number = line ? sourceLines().indexOf(line) + 1 : editor()?.lineAt(target);
    return number ? { lines: [number], inSource: true } : undefined;
  }

  function follow(found) {
    pointed = undefined;
    kept = found;
    paint();
    // Of the many places that a line may have been copied to, the loop on show comes first.
    if (found.inSource) return reveal(box(), ".lk-hot[data-linked]") || reveal(box(), "[data-linked]");
    const line = sourceLines()[found.lines[0] - 1];
    if (line) revealElement(line.parentElement, line);
    editor()?.reveal(found.lines[0]);
  }

  for (const type of ["mouseover", "mouseleave"])
    root.addEventListener(type, ({ target }) => {
      const found = live() && type === "mouseover" ? under(target) : undefined;
      if (String(found?.lines) !== String(pointed?.lines)) (pointed = found), paint();
    });
  root.addEventListener("click", ({ target }) => {
    const found = live() && under(target);
    if (found) follow(found);
  });
  return paint;
}
