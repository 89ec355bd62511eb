// The tabs, and the look at the server that keeps them current.
const tryView = () => trying(() => store.model.heatMaps);
const TABS = {
  model: { Teach: teachView, Review: reviewView, Model: modelView, Try: tryView },
  site: { Site: siteView, Model: modelView, Try: tryView },
  federation: { Sites: federationView, Model: modelView, Try: tryView },
};
const views = new Map();

function noModelYet(first) {
  const advice = store.state.kind === "site" ? "It arrives with the federation's first lesson." : h("a.button", { href: `#${first}` }, "Teach one");
  return { element: empty("There is no model yet", advice), update() {} };
}

store.changed = async () => {
  const { kind, name } = store.state, tabs = Object.keys(TABS[kind]), asked = location.hash.slice(1);
  const tab = tabs.includes(asked) ? asked : tabs[0], key = tab === tabs[0] || store.model ? tab : "";
  if (!byId("tabs").firstChild) {
    fill(byId("name"), (document.title = name));
    fill(byId("tabs"), tabs.map((each) => h("a", { href: `#${each}` }, each)));
    fill(byId("work"), work.element);
  }
  for (const link of byId("tabs").children) link.ariaCurrent = link.textContent === tab ? "page" : null;
  if (!views.has(key)) views.set(key, key ? TABS[kind][key]() : noModelYet(tabs[0]));
  const view = views.get(key);
  if (byId("view").firstChild !== view.element) fill(byId("view"), view.element);
  work.update();
  await view.update();
};

addEventListener("hashchange", () => {
  store.state?.jobs.filter((job) => job.state === "done").forEach(dismiss);
  return store.state && store.changed();
});

(async () => {
  for (let wasGone = false; ; ) {
    const began = performance.now(), fault = await refresh().then(() => null, (error) => error);
    if (fault && !wasGone) Promise.reject(fault);
    if (wasGone && !fault) byId("notice").hidden = true;
    wasGone = Boolean(fault);
    // A large collection is fetched less often, so that the model keeps most of the processor.
    const pause = Math.max(store.state && (store.isBusy || sending.size) ? 300 : 1000, 8 * (performance.now() - began));
    await new Promise((resolve) => setTimeout(resolve, Math.min(pause, 4000)));
  }
})();
