// Shows HTML that Python has built and escaped. It keeps scroll positions and focus across updates,
// reports clicks on [data-pick], and lights the source lines of the step that is pointed at.
function render({ model, el }) {
  el.classList.add("lk-pane");
  const draw = () => {
    const scrolled = [...el.querySelectorAll("[data-scroll]")].map((box) => [box.scrollTop, box.scrollLeft]);
    const focused = el.contains(document.activeElement) ? document.activeElement.dataset.pick : undefined;
    el.innerHTML = model.get("value");
    el.querySelectorAll("[data-scroll]").forEach((box, n) => {
      if (scrolled[n]) [box.scrollTop, box.scrollLeft] = scrolled[n];
    });
    if (focused !== undefined) el.querySelector(`[data-pick="${focused}"]`)?.focus({ preventScroll: true });
  };
  const light = (event) => {
    const step = event.type.endsWith("out") ? undefined : event.target.closest("[data-step]")?.dataset.step;
    for (const line of el.closest(".lk-panel")?.querySelectorAll("[data-steps]") ?? [])
      line.classList.toggle("lk-lit", line.dataset.steps.split(" ").includes(step));
  };
  for (const type of ["mouseover", "mouseout", "focusin", "focusout"]) el.addEventListener(type, light);
  // A redraw between press and release would swallow a click, so the pointer acts on the press.
  const pick = (event) => {
    const picked = event.target.closest("[data-pick]");
    const byKeyboard = event.type === "click" && event.detail === 0;
    if (picked && (byKeyboard || event.type === "pointerdown")) model.send({ pick: Number(picked.dataset.pick) });
  };
  for (const type of ["pointerdown", "click"]) el.addEventListener(type, pick);
  // JupyterLab would take the arrow keys and Enter as commands for the notebook.
  requestAnimationFrame(() => el.closest(".lk-panel")?.setAttribute("data-lm-suppress-shortcuts", "true"));
  model.on("change:value", draw);
  draw();
}

export default { render };
