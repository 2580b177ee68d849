// The editor: JupyterLab's own CodeMirror, or a plain text box where there is no JupyterLab.
// Either has `text`, `mark(notes by line)`, `focus()` and `destroy()`.

async function openEditor(host, text, changed) {
  let parts;
  try {
    const names = ["@codemirror/view", "@codemirror/state", "@codemirror/commands", "@codemirror/language", "@jupyterlab/codemirror"];
    parts = await Promise.all(names.map(sharedModule));
    parts.push(await parts[4].EditorLanguageRegistry.getDefaultLanguages().find(({ name }) => name === "C").load());
  } catch {
    return plainEditor(host, text, changed);
  }
  return codeMirror(host, text, changed, ...parts);
}

function codeMirror(host, text, changed, views, { StateEffect, StateField, Transaction }, commands, language, lab, c) {
  const { Decoration, EditorView, WidgetType } = views;
  class Note extends WidgetType {
    constructor(text) {
      super();
      this.text = text;
    }
    toDOM() {
      return Object.assign(document.createElement("div"), { className: "lk-mark", textContent: this.text });
    }
  }
  const setMarks = StateEffect.define();
  const marks = StateField.define({
    create: () => Decoration.none,
    update: (now, change) => change.effects.find((effect) => effect.is(setMarks))?.value ?? now.map(change.changes),
    provide: (field) => EditorView.decorations.from(field),
  });
  const fromPython = Transaction.remote.of(true);
  const view = new EditorView({
    doc: text,
    parent: host,
    extensions: [
      views.lineNumbers(),
      views.keymap.of([...commands.defaultKeymap, ...commands.historyKeymap, commands.indentWithTab]),
      commands.history(),
      language.indentUnit.of("    "),
      language.indentOnInput(),
      language.bracketMatching(),
      lab.jupyterTheme,
      c,
      marks,
      EditorView.contentAttributes.of({ "aria-label": "Kernel source" }),
      EditorView.updateListener.of((update) => {
        if (update.docChanged && !update.transactions.some((x) => x.annotation(Transaction.remote))) changed();
      }),
    ],
  });
  return {
    get text() {
      return view.state.doc.toString();
    },
    set text(insert) {
      view.dispatch({ changes: { from: 0, to: view.state.doc.length, insert }, annotations: fromPython });
    },
    mark(notes) {
      const { doc } = view.state;
      const ranges = Object.entries(notes).flatMap(([number, text]) => {
        const line = doc.line(Math.max(Math.min(Number(number), doc.lines), 1));
        const note = Decoration.widget({ widget: new Note(text), block: true, side: 1 });
        return [Decoration.line({ class: "lk-faulty" }).range(line.from), note.range(line.to)];
      });
      view.dispatch({ effects: setMarks.of(Decoration.set(ranges, true)) });
      const { top } = ranges.length ? view.lineBlockAt(ranges[0].from) : {};
      const box = view.scrollDOM;
      if (top < box.scrollTop || top > box.scrollTop + box.clientHeight - 40) box.scrollTop = top - box.clientHeight / 5;
    },
    focus: () => view.focus(),
    destroy: () => view.destroy(),
  };
}

function plainEditor(host, text, changed) {
  const box = Object.assign(document.createElement("textarea"), { value: text, spellcheck: false, oninput: changed });
  const notes = Object.assign(document.createElement("div"), { className: "lk-mark" });
  box.setAttribute("aria-label", "Kernel source");
  host.append(box, notes);
  return {
    get text() {
      return box.value;
    },
    set text(value) {
      box.value = value;
    },
    mark: (found) => (notes.textContent = Object.entries(found).map(([n, text]) => `Line ${n}: ${text}`).join("\n")),
    focus: () => box.focus({ preventScroll: true }),
    destroy: () => host.replaceChildren(),
  };
}

// Keeps an editor in step with Python's draft. What Python has not yet heard is also kept in the browser,
// and is handed to the next panel on the same kernel if this one's Python never hears it.
function draftEditor(host, owner, send, changed) {
  const key = `labkit edit ${owner}`;
  let [editor, state, marked, timer] = [];
  let opening = Promise.resolve();
  const backUp = (draft) => {
    try {
      const held = localStorage.getItem(key);
      draft ? localStorage.setItem(key, JSON.stringify(draft)) : localStorage.removeItem(key);
      return JSON.parse(held);
    } catch {
      return null; // storage is switched off, or full
    }
  };
  const typed = () => ({ ...state.draft, text: editor.text });
  const flush = () => {
    if (timer === undefined) return;
    timer = void clearTimeout(timer);
    send({ do: "type", draft: typed() });
  };
  const edited = () => {
    backUp(typed());
    clearTimeout(timer);
    timer = setTimeout(flush, 250);
    changed();
  };
  const unheard = backUp(null);
  if (unheard) backUp(unheard), send({ do: "type", draft: unheard });
  let owed = Boolean(unheard); // whether the browser's copy is this page's to remove
  host.addEventListener("focusout", flush);

  async function show(wanted, caughtUp, focus) {
    if (wanted?.draft.id !== state?.draft.id) {
      flush();
      editor?.destroy();
      editor = marked = undefined;
      if (wanted) editor = await openEditor(host, wanted.draft.text, () => ((owed = true), edited()));
      if (focus) editor?.focus();
    }
    state = wanted;
    if (caughtUp() && timer === undefined) {
      if (owed) backUp(null);
      owed = false;
      if (editor && editor.text !== state.draft.text) editor.text = state.draft.text;
    }
    const marks = JSON.stringify([state?.built, state?.marks]);
    if (editor && editor.text === state.built && marks !== marked) editor.mark(state.marks), (marked = marks);
    changed();
  }

  return {
    flush,
    update: (wanted, caughtUp, focus) => (opening = opening.then(() => show(wanted(), caughtUp, focus))),
    text: () => editor?.text,
    unbuilt: () => Boolean(editor && state && editor.text !== state.built),
    destroy: () => (flush(), editor?.destroy()),
  };
}
