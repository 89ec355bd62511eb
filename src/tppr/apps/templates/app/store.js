// The page's copy of how things stand. The server has the only one that counts.
const store = {
  state: null, images: [], revision: null, changed: () => {},
  get model() { return this.state.model; },
  get several() { return this.model ? this.model.several : this.state.choices.multi_label; },
  get isBusy() { return this.state.jobs.some(isUnfinished); },
  picture: (image, { full, heat }) => `images/${image.id}/${full ? `full?heat=${heat}` : "small"}`,
  // Shown at once, and then as the server has it.
  async edit(pairs) {
    const known = new Map(this.images.map((image) => [image.id, image]));
    for (const [{ id, label }, labels] of pairs) Object.assign(known.get(id) ?? {}, { edit: keyOf(labels) === keyOf(label) ? null : labels });
    this.changed();
    this.revision = null;
    await post("labels", Object.fromEntries(pairs.map(([image, labels]) => [image.id, labels])));
  },
};
const isUnfinished = (job) => job.state === "waiting" || job.state === "running";
const idsOf = (images) => images.map(({ id }) => id);
const lastJob = (kind) => store.state.jobs.findLast((job) => job.kind === kind && job.state === "done");
let refreshing = Promise.resolve();

// One after the other, so that an old answer never replaces a newer one.
function refresh() {
  refreshing = refreshing.catch(() => {}).then(async () => {
    const state = await request("state");
    if (state.kind === "model" && state.revision !== store.revision) Object.assign(store, await request("images"));
    store.state = state;
    await store.changed();
  });
  return refreshing;
}

async function post(path, body = {}) {
  const answer = await request(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
  await refresh();
  return answer;
}

// Resolves to the job once it has ended.
async function finished({ id }) {
  for (;;) {
    const job = store.state.jobs.find((each) => each.id === id);
    if (!job || !isUnfinished(job)) return job ?? {};
    await new Promise((resolve) => setTimeout(resolve, 200));
  }
}

// A part of the page that is drawn again only when what it shows has changed.
function following(shows, draw) {
  const element = h("div");
  let drawn;
  const update = () => {
    const now = JSON.stringify(shows());
    if (now !== drawn) refill(element, draw());
    drawn = now;
  };
  return { element, update };
}

const together = (...parts) => ({
  element: h("div", {}, parts.map((part) => part.element ?? part)),
  update: async () => { for (const part of parts) await part.update?.(); },
});
