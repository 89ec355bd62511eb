// What every page is made of.
const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const fill = (parent, ...children) => (parent.replaceChildren(...present(children)), parent);
const countOf = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
const percent = (value) => (value === null ? "n/a" : `${value.toFixed(1)} %`);

// As in h("p.soft", {}, "text"). Strings become text nodes, so a name is never read as markup.
function h(kind, properties, ...children) {
  const [tag, ...classes] = kind.split("."), made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes.filter(Boolean));
  return children.length ? fill(made, children) : made;
}

const button = (text, onclick, style = "", more = {}) => h(`button.${style}`, { type: "button", onclick, ...more }, text);
const field = (text, input, hint) => h("label.field", {}, h("span", {}, text), input, hint && h("small", {}, hint));
const tick = (text, checked, onchange, more = {}) =>
  h("label.tick", {}, h("input", { type: "checkbox", checked, onchange: (event) => onchange(event.target.checked), ...more }), text);
const empty = (heading, ...rest) => h("div.empty", {}, h("h2", {}, heading), rest.map((part) => (typeof part === "string" ? h("p", {}, part) : part)));
const panel = (heading, ...rest) => h("section.panel", {}, h("h2", {}, heading), rest);
const facts = (pairs) => h("dl.facts", {}, present(pairs.map((pair) => pair && h("div", {}, h("dt", {}, pair[0]), h("dd", {}, pair[1])))));

function table(heads, rows) {
  return h("div.scroll", { tabIndex: 0 }, h("table", {},
    h("thead", {}, h("tr", {}, heads.map((head) => h("th", { scope: "col" }, head)))),
    h("tbody", {}, rows.map(([head, ...rest]) => h("tr", {}, h("th", { scope: "row" }, head), rest.map((cell) => h("td", {}, cell)))))));
}

function save(name, href) {
  h("a", { href, download: name }).click();
}

// An error whose message is meant for the user.
class Refusal extends Error {}

function tell(sentence) {
  const notice = byId("notice");
  fill(notice, h("span", {}, sentence), button("Close", () => (notice.hidden = true))).hidden = false;
}

addEventListener("unhandledrejection", (event) => {
  const isMeant = event.reason instanceof Refusal;
  if (isMeant) event.preventDefault();
  tell(isMeant ? event.reason.message : "That did not work. Reload the page, and try again.");
});

async function request(path, options) {
  const gone = () => {
    throw new Refusal("tppr does not answer, or a file could not be read. If it was stopped, start it again and open the link that it prints.");
  };
  const response = await fetch(path, options).catch(gone);
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  const sentence = typeof answer?.detail === "string" ? answer.detail : "tppr could not do that. Reload the page, and try again.";
  throw Object.assign(new Refusal(sentence), { status: response.status });
}

function dialog(style, ...children) {
  const made = h(`dialog.${style}`, { onclose: () => made.remove() }, children);
  document.body.append(made);
  made.showModal();
  return made;
}

// Resolves to whether the user agreed.
function ask(heading, verb, ...body) {
  return new Promise((resolve) => {
    const form = h("form", { method: "dialog" }, h("h2", {}, heading),
      body.map((part) => (typeof part === "string" ? h("p", {}, part) : part)),
      h("div.row.end", {}, button("Cancel", () => shown.close()), h("button.primary", { value: "yes" }, verb)));
    const shown = dialog("question", form);
    shown.ariaLabel = heading;
    shown.addEventListener("close", () => resolve(shown.returnValue === "yes"));
  });
}

function nameInput(names, value = "") {
  const id = `names-${Math.random()}`, input = h("input", { value, required: true, maxLength: 255, pattern: ".*\\S.*", autocomplete: "off" });
  input.setAttribute("list", id);
  return [input, h("datalist", { id }, names.map((name) => h("option", { value: name })))];
}

// Resolves to the name, or to null.
async function askName(heading, verb, names, value, ...more) {
  const [input, list] = nameInput(names, value);
  return (await ask(heading, verb, ...more, field("Name", input), list)) ? input.value.trim() : null;
}

async function filesUnder(entry) {
  const read = (method, of) => new Promise((resolve, reject) =>
    method.call(of, resolve, () => reject(new Refusal(`'${entry.name}' could not be read.`))));
  if (entry.isFile) return [{ file: await read(entry.file, entry), path: entry.fullPath }];
  const reader = entry.createReader(), found = [];
  for (let some; (some = await read(reader.readEntries, reader)).length; ) found.push(await Promise.all(some.map(filesUnder)));
  return found.flat(2);
}

// `take` gets a list of {file, path}. A drop anywhere goes to the zone that is showing.
function dropZone(heading, hint, take, { folders = false, id = "" } = {}) {
  const chooser = (text, more) => h("label.button", {}, text, h("input.unseen", {
    type: "file", multiple: true, ...more,
    onchange: ({ target }) => {
      const files = [...target.files].map((file) => ({ file, path: file.webkitRelativePath || file.name }));
      target.value = "";  // or the same file could not be chosen again
      if (files.length) return take(files);
    },
  }));
  return h("div.drop", { take }, h("b", {}, heading), h("p", {}, hint),
    h("div.row", {}, chooser("Choose files", id ? { id } : {}), folders && chooser("Choose a folder", { webkitdirectory: true })));
}

addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", async (event) => {
  event.preventDefault();
  const zone = [...document.querySelectorAll(".drop")].findLast((each) => each.offsetParent);
  const { items, files } = event.dataTransfer, entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  const found = entries.length ? (await Promise.all(entries.map(filesUnder))).flat() : [...files].map((file) => ({ file, path: file.name }));
  if (zone && found.length) await zone.take(found);
});
