// What the panel takes from JupyterLab. Other front ends lack these, and the panel does without.

// A module that JupyterLab shares with its extensions. A widget is no extension, so it asks the page's
// bundler, by handing it an empty chunk.
async function sharedModule(name) {
  const chunks = Object.keys(window).find((key) => /packChunk_jupyter.*(application|notebook|app)/i.test(key));
  let bundler;
  window[chunks].push([[Symbol()], {}, (found) => (bundler = found)]);
  const [shared] = Object.values(bundler.S.default[name]);
  return (await shared.get())();
}

// Calls `gone` when the Python that made the panel has ended. Gives a function that stops watching.
function watchKernel(model, gone) {
  const manager = model.widget_manager;
  const signals = [manager?.kernel?.statusChanged, manager?.kernel?.disposed, manager?.context?.sessionContext.kernelChanged];
  const hear = (_, status) => {
    if (typeof status !== "string" || /restarting|terminating|dead/.test(status)) gone();
  };
  for (const signal of signals) signal?.connect(hear);
  model.on("comm:close", gone);
  return () => signals.forEach((signal) => signal?.disconnect(hear));
}

// A widget's messages wait for the cell that is running, so Stop goes round it, through a subshell.
async function stopPastCell(model) {
  const kernel = model.widget_manager?.kernel;
  if (!kernel?.supportsSubshells) return;
  const { subshell_id } = (await kernel.requestCreateSubshell({}).done).content;
  const [msg_id, date] = [`labkit-${Math.random()}`, new Date().toISOString()];
  const header = { msg_id, date, subshell_id, msg_type: "execute_request", session: kernel.clientId, username: "", version: "5.3" };
  const code = `__import__("importlib").import_module("labkit.ui.widget").stop(${JSON.stringify(model.get("setup").name)})`;
  const content = { code, silent: true, store_history: false, allow_stdin: true, stop_on_error: false };
  await kernel.sendShellMessage({ channel: "shell", header, parent_header: {}, metadata: {}, content, buffers: [] }, true).done;
  kernel.requestDeleteSubshell({ subshell_id });
}

// Keeps the notebook's saved copy of the panel up to date: soon after a change, and before any save. Python
// could not, once the tab has been reloaded. Gives a function that stops it; or nothing, outside JupyterLab.
function keepSavedCopy(model) {
  const context = model.widget_manager?.context;
  if (!context?.model?.cells) return undefined;
  const update = () => {
    const [html, { name }] = [model.get("saved"), model.get("setup")];
    for (const cell of context.model?.cells ?? [])
      for (let n = 0; n < (cell.outputs?.length ?? 0); n++) {
        const held = [cell.outputs.get(n).data["text/html"] ?? ""].flat().join("");
        if (held.includes(name) && held !== html)
          cell.outputs.set(n, { output_type: "display_data", data: { "text/html": html }, metadata: {} });
      }
  };
  let timer;
  const soon = () => (clearTimeout(timer), (timer = setTimeout(update, 1000)));
  const saving = (_, state) => state === "started" && update();
  context.saveState.connect(saving);
  model.on("change:saved", soon);
  soon();
  return () => context.saveState.disconnect(saving);
}
