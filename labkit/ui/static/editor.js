// The editor: JupyterLab's own CodeMirror, or a plain text box where there is no JupyterLab.
// Either has `text`, `mark(notes by line, lines of advice)`, `focus()` and `destroy()`; and for links.js,
// `style(attributes by line)`, `lineAt(element)` and `reveal(line)`.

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
    constructor(text, calm) {
      super();
      this.parts = { className: `lk-mark ${calm ? "lk-advised" : ""}`, textContent: text };
    }
    toDOM() {
      return Object.assign(document.createElement("div"), this.parts);
    }
  }
  const [setMarks, setStyles] = [StateEffect.define(), StateEffect.define()];
  const decorations = (set) =>
    StateField.define({
      create: () => Decoration.none,
      update: (now, change) => change.effects.find((effect) => effect.is(set))?.value ?? now.map(change.changes),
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
      decorations(setMarks),
      decorations(setStyles),
      EditorView.contentAttributes.of({ "aria-label": "Kernel source" }),
      EditorView.updateListener.of((update) => {
        if (update.docChanged && !update.transactions.some((x) => x.annotation(Transaction.remote))) changed();
      }),
    ],
  });
  const line = (number) => view.state.doc.line(Math.max(Math.min(Number(number), view.state.doc.lines), 1));
  let styled;
  return {
    get text() {
      return view.state.doc.toString();
    },
    set text(insert) {
      view.dispatch({ changes: { from: 0, to: view.state.doc.length, insert }, annotations: fromPython });
    },
    mark(notes, advised) {
      const ranges = Object.entries(notes).flatMap(([number, text]) => {
        const [{ from, to }, calm] = [line(number), advised.includes(Number(number))];
        const note = Decoration.widget({ widget: new Note(text, calm), block: true, side: 1 });
        return [Decoration.line({ class: calm ? "lk-advised" : "lk-faulty" }).range(from), note.range(to)];
      });
      view.dispatch({ effects: setMarks.of(Decoration.set(ranges, true)) });
    },
    style(styles) {
      if (styled === (styled = JSON.stringify(styles))) return;
      const ranges = Object.entries(styles).map(([n, attributes]) => Decoration.line({ attributes }).range(line(n).from));
      view.dispatch({ effects: setStyles.of(Decoration.set(ranges, true)) });
    },
    lineAt(element) {
      const own = element.closest(".cm-line");
      return view.dom.contains(own) ? view.state.doc.lineAt(view.posAtDOM(own)).number : undefined;
    },
    reveal(number) {
      const [{ top }, box] = [view.lineBlockAt(line(number).from), view.scrollDOM];
      if (top < box.scrollTop || top > box.scrollTop + box.clientHeight - 40) box.scrollTop = top - box.clientHeight / 5;
    },
    focus: () => view.focus(),
    destroy: () => view.destroy(),
  };
}

function plainEditor(host, text, changed) {
  const box = Object.assign(document.createElement("textarea"), { value: text, spellcheck: false, oninput: changed });
  const notes = document.createElement("div");
  const lineAt = (position) => box.value.slice(0, position).split("\n").length;
  box.setAttribute("aria-label", "Kernel source");
  host.append(box, notes);
  return {
    get text() {
      return box.value;
    },
    set text(value) {
      box.value = value;
    },
    mark(found, advised) {
      const note = ([n, text]) => {
        const className = `lk-mark ${advised.includes(Number(n)) ? "lk-advised" : ""}`;
        return Object.assign(document.createElement("div"), { className, textContent: `Line ${n}: ${text}` });
      };
      notes.replaceChildren(...Object.entries(found).map(note));
    },
    // A text box cannot colour a line, nor tell which is pointed at.
    style: () => undefined,
    lineAt: (element) => (element === box && box.matches(":focus") ? lineAt(box.selectionStart) : undefined),
    reveal(number) {
      const top = (number - 1) * parseFloat(getComputedStyle(box).lineHeight);
      if (top < box.scrollTop || top > box.scrollTop + box.clientHeight - 40) box.scrollTop = top - box.clientHeight / 5;
    },
    focus: () => box.focus({ preventScroll: true }),
    destroy: () => host.replaceChildren(),
  };
}

// Keeps an editor in step with Python's draft. What Python has not yet heard is also kept in the browser,
// and is handed to the next panel on the same kernel if this one's Python never hears it.
function draftEditor(host, owner, send, changed) {
  const key = `labkit edit ${owner}`;
  let [editor, state, marked, faulted, timer] = [];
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
      editor = marked = faulted = undefined;
      if (wanted) editor = await openEditor(host, wanted.draft.text, () => ((owed = true), edited()));
      if (focus) editor?.focus();
    }
    state = wanted;
    if (caughtUp() && timer === undefined) {
      if (owed) backUp(null);
      owed = false;
      if (editor && editor.text !== state.draft.text) editor.text = state.draft.text;
    }
    if (editor && editor.text === state.built) showMarks(state);
    changed();
  }

  // Only a new fault scrolls: advice arrives late, when its reader may be at work elsewhere.
  function showMarks({ built, marks, advised }) {
    const faults = Object.entries(marks).filter(([number]) => !advised.includes(Number(number)));
    const [all, urgent] = [JSON.stringify([built, marks, advised]), JSON.stringify([built, faults])];
    if (all !== marked) editor.mark(marks, advised);
    if (urgent !== faulted && faults.length) editor.reveal(faults[0][0]);
    [marked, faulted] = [all, urgent];
  }

  return {
    flush,
    update: (wanted, caughtUp, focus) => (opening = opening.then(() => show(wanted(), caughtUp, focus))),
    text: () => editor?.text,
    open: () => editor,
    unbuilt: () => Boolean(editor && state && editor.text !== state.built),
    destroy: () => (flush(), editor?.destroy()),
  };
}
