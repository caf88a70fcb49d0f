// TensorBoard calls render() inside the tab's own frame. The outer window's address says what is shown.
const RUN = "diagRun", TRACE = "diagTrace", PAGE = "", POLL_MS = 3000;
const START_UP = [{ id: "dev.perfetto.ExpandTracksByRegex", args: [".*"] }];
// Without a page named, this copy of Perfetto looks for a trace on a port of its own.
const PERFETTO = `./perfetto/index.html#!/viewer?hideSidebar=true&startupCommands=${encodeURIComponent(JSON.stringify(START_UP))}`;
const NOTHING_YET = "There is no run or trace here. Make one with `diag profile`, and it will appear.";

function element(tag, label, style) {
  const made = document.createElement(tag);
  made.setAttribute("aria-label", label);
  Object.assign(made.style, style);
  return made;
}

async function fetched(route, query = {}) {
  const response = await fetch(`./${route}?${new URLSearchParams(query)}`);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

// Perfetto listens only once it has loaded, and then answers a PING.
function whenReady(frame) {
  return new Promise((resolve) => {
    const timer = setInterval(() => frame.contentWindow?.postMessage("PING", location.origin), 100);
    addEventListener("message", function listen(event) {
      if (event.source !== frame.contentWindow || event.data !== "PONG") return;
      clearInterval(timer);
      removeEventListener("message", listen);
      resolve();
    });
  });
}

function chosenInAddress() {
  const query = new URLSearchParams(top.location.search);
  return { run: query.get(RUN), view: query.get(TRACE) ?? PAGE };
}

function addressWith({ run, view }, address = top.location) {
  const changed = new URL(address, top.location);
  for (const [key, value] of [[RUN, run], [TRACE, view]]) {
    if (value) changed.searchParams.set(key, value);
    else changed.searchParams.delete(key);
  }
  return changed;
}

// TensorBoard's router writes back the query that it saw at load, as on Back or a change of theme. Ours is kept out of that.
function guardAddress() {
  for (const method of ["pushState", "replaceState"]) {
    top.history[method] = (state, title, address) => setAddress(method, chosenInAddress(), address ?? top.location, state);
  }
}

function setAddress(method, choice, address = top.location, state = top.history.state) {
  top.History.prototype[method].call(top.history, state, "", addressWith(choice, address));
}

class Tab {
  constructor() {
    this.runs = element("select", "Run", { maxWidth: "100%" });
    this.views = element("select", "View", { maxWidth: "100%" });
    this.status = element("span", "Status");
    this.status.setAttribute("role", "status");
    this.frame = this.shown = this.listed = null;
    const bar = element("nav", "diag", { display: "flex", flexWrap: "wrap", gap: "8px", padding: "8px", alignItems: "center" });
    bar.append(this.runs, this.views, this.status);
    document.body.append(bar);
    this.runs.onchange = () => this.choose(this.runs.value, PAGE);
    this.views.onchange = () => this.choose(this.runs.value, this.views.value);
    addEventListener("message", (event) => this.onMessage(event));
  }

  onMessage({ source, data }) {
    if (source !== this.frame?.contentWindow) return;
    if (data?.wantsTheme) this.applyTheme();
    if (data?.cell) this.choose(this.shown.run === "." ? data.cell : `${this.shown.run}/${data.cell}`, PAGE); // of a sweep
  }

  applyTheme() {
    const theme = top.document.body.classList.contains("dark-mode") ? "dark" : "light";
    document.documentElement.style.colorScheme = theme;
    if (this.shown?.view === PAGE) this.frame?.contentWindow.postMessage({ theme }, location.origin);
    const perfetto = this.frame?.contentWindow.app;
    perfetto?.settings.get("theme")?.set(theme);
    perfetto?.raf.scheduleFullRedraw();
  }

  choose(run, view) {
    setAddress("pushState", { run, view });
    this.followAddress();
  }

  async listRuns() {
    const labels = await (await fetched("labels")).text();
    if (labels === this.listed) return;
    this.listed = labels;
    this.runs.replaceChildren(...JSON.parse(labels).map(([name, label]) => new Option(label, name)));
    this.runs.hidden = this.views.hidden = !this.runs.length;
    this.runs.value = chosenInAddress().run;
    if (!this.frame) this.shown = null; // what could not be shown may be there now
    await this.followAddress();
  }

  // What is already shown is left alone, so that it keeps its zoom.
  async followAddress() {
    if (chosenInAddress().run === null && this.runs.length) setAddress("replaceState", { ...chosenInAddress(), run: this.runs.options[0].value });
    const choice = chosenInAddress();
    if (choice.run === this.shown?.run && choice.view === this.shown.view) return;
    this.shown = choice;
    this.frame?.remove(); // a new frame adds nothing to the history, so Back goes to the run before
    this.frame = null;
    this.runs.value = choice.run;
    this.views.replaceChildren(new Option("Report", PAGE));
    this.status.textContent = choice.run === null ? NOTHING_YET : "Loading…";
    try {
      if (choice.run !== null) await this.load(choice);
    } catch (error) {
      if (choice === this.shown) this.status.textContent = error.message;
    }
  }

  async load(choice) {
    const { run, view } = choice, { traces, notice } = await (await fetched("traces", { run })).json();
    if (choice !== this.shown) return;
    if (view !== PAGE && !traces.includes(view)) {
      setAddress("replaceState", { run, view: PAGE });
      return this.followAddress();
    }
    this.views.append(...traces.map((name) => new Option(`Whole trace: ${name}`, name)));
    this.views.value = view;
    const frame = this.frame = element("iframe", "diag report", { border: 0, flex: 1, width: "100%" });
    frame.src = view === PAGE ? `./report?${new URLSearchParams({ run })}` : PERFETTO;
    document.body.append(frame);
    if (view !== PAGE) {
      const [response] = await Promise.all([fetched("trace", { run, name: view }), whenReady(frame)]);
      const buffer = await response.arrayBuffer();
      if (choice !== this.shown) return;
      frame.contentWindow.postMessage({ perfetto: { buffer, title: view } }, location.origin);
      this.applyTheme();
    }
    this.status.textContent = notice;
  }
}

export async function render() {
  Object.assign(document.body.style, {
    margin: 0, height: "100vh", display: "flex", flexDirection: "column", font: "14px system-ui", background: "Canvas",
  });
  guardAddress();
  const tab = new Tab();
  new MutationObserver(() => tab.applyTheme()).observe(top.document.body, { attributeFilter: ["class"] });
  tab.applyTheme();
  top.addEventListener("popstate", () => tab.followAddress());
  for (;;) {
    if (tab.listed === null || (!document.hidden && innerWidth)) await tab.listRuns().catch(() => {}); // the server may be gone
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
