// What the page's scripts share. Names come from traces, so they reach the page only as text.
const data = JSON.parse(document.getElementById("data").textContent);

function make(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// The same digits as units.duration() gives, so that a figure reads alike everywhere.
function duration(us) {
  const [value, unit] = us >= 999500 ? [us / 1e6, "s"] : us >= 999.5 ? [us / 1e3, "ms"] : [us, "µs"];
  if (value < 0.05) return "0 µs";
  return `${value.toFixed(value >= 100 ? 0 : value >= 10 || unit === "µs" ? 1 : 2)} ${unit}`;
}

function instant(ns) {
  const [value, unit] = ns >= 1e9 ? [ns / 1e9, "s"] : ns >= 1e6 ? [ns / 1e6, "ms"] : [ns / 1e3, "µs"];
  return `${+value.toPrecision(7)} ${unit}`;
}

const wordsFor = (kind) => new Map(Object.entries(data.words)).get(kind) ?? kind;
const shortName = (name) => name.replace(/^void |at::native::|\(anonymous namespace\)::|<unnamed>::|^\/.*\//g, "");

// Lets a long name wrap between its parts, as page.py does.
const breakable = (name) => name.split(/(?<=[_/(<,]|::|[a-z]\.)(?=\w)/).flatMap((part) => [part, make("wbr")]);

function linkButton(text, onclick, className = "") {
  return make("button", { className: `link ${className}`, textContent: text, onclick });
}

// A button beside a shortened name swaps it for the whole one, and back.
function toggleWholeName(button, holder, whole) {
  const short = [...holder.childNodes];
  button.setAttribute("aria-expanded", "false");
  button.onclick = () => {
    const opens = button.getAttribute("aria-expanded") === "false";
    holder.replaceChildren(...opens ? breakable(whole) : short);
    button.setAttribute("aria-expanded", opens);
    button.textContent = opens ? "shorten" : "show whole name";
  };
}

function nameElement(name, room = 160) {
  const text = make("span", {}, ...breakable(name.length > room ? `${shortName(name).slice(0, room - 1)}…` : name));
  if (name.length <= room) return text;
  const button = linkButton("show whole name");
  toggleWholeName(button, text, name);
  return make("span", {}, text, " ", button);
}

// What the reader was looking at lasts through a reload. A notebook's sandboxed frame has no storage.
const memory = {
  read() {
    try { return JSON.parse(sessionStorage.getItem(`diag ${data.id}`)); } catch { return null; }
  },
  write(state) {
    try { sessionStorage.setItem(`diag ${data.id}`, JSON.stringify(state)); } catch { /* nothing is kept */ }
  },
};

// TensorBoard's tab has a theme of its own, and sends it.
function followTheme(onChange) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  let chosen = null;
  const apply = () => {
    document.documentElement.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
    onChange();
  };
  system.addEventListener("change", apply);
  addEventListener("message", (event) => {
    if (event.source !== parent || !["dark", "light"].includes(event.data?.theme)) return;
    chosen = event.data.theme;
    apply();
  });
  apply();
  if (parent !== window) parent.postMessage({ wantsTheme: true }, "*");
}

const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim() || "#999999";

// Black or white, whichever has more contrast. The better one always passes WCAG AA.
function inkOn(colour) {
  const [red, green, blue] = colour.match(/\w\w/g).map((pair) => parseInt(pair, 16) / 255)
    .map((level) => level <= 0.04045 ? level / 12.92 : ((level + 0.055) / 1.055) ** 2.4);
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 ? "#000000" : "#ffffff";
}
