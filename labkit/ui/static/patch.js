// Brings the page up to date with HTML from Python, in place: a slider that is being dragged, the focus and
// scroll positions all survive.

// `inputs` says whether controls take Python's values, which lag while it has messages still to hear.
function patch(parent, html, inputs) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const scrolled = [];
  patchChildren(parent, template.content, inputs, scrolled);
  const boxes = new Set(scrolled);
  for (const box of boxes) {
    // A loop runs on below its first line, so that goes to the top even if it is in sight.
    if (box.matches(".lk-assembly")) box.scrollTop += topOf(box.querySelector("[aria-current]")) - topOf(box) - 4;
    else reveal(box, ".lk-faulty") || reveal(box, ".lk-changed, [aria-current]");
  }
}

const topOf = (element) => element.getBoundingClientRect().top;

// A box is scrolled to what matters in it when it is new, or when its data-scroll changes.
function patchChildren(parent, wanted, inputs, scrolled) {
  const old = [...parent.childNodes];
  const fresh = [...wanted.childNodes];
  fresh.forEach((node, n) => {
    const own = old[n];
    const alike = own?.nodeName === node.nodeName && own.type === node.type && own.dataset?.view === node.dataset?.view;
    if (alike && node.nodeType === Node.ELEMENT_NODE) return patchElement(own, node, inputs, scrolled);
    if (alike) return own.data === node.data || (own.data = node.data);
    if (own) own.replaceWith(node);
    else parent.append(node);
    if (node.matches?.("[data-scroll]")) scrolled.push(node);
    scrolled.push(...(node.querySelectorAll?.("[data-scroll]") ?? []));
  });
  for (const node of old.slice(fresh.length)) node.remove();
}

function patchElement(own, wanted, inputs, scrolled) {
  if (own.dataset.scroll !== wanted.dataset.scroll) scrolled.push(own);
  for (const { name } of [...own.attributes])
    if (!wanted.hasAttribute(name) && name !== "open" && name !== "data-typing") own.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (own.getAttribute(name) !== value) own.setAttribute(name, value);
  const { value, checked } = wanted;
  patchChildren(own, wanted, inputs, scrolled);
  if (inputs && own.matches("input:not([data-typing]), select")) {
    if (own.value !== value) own.value = value;
    own.checked = checked;
  }
}

// Scrolls the box alone, never the notebook, and only if the first match is out of sight.
function reveal(box, selector) {
  const found = box.querySelector(selector);
  if (found) revealElement(box, found);
  return Boolean(found);
}

function revealElement(box, found) {
  const [outer, inner] = [box.getBoundingClientRect(), found.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) box.scrollTop += inner.top - outer.top - outer.height / 5;
}
