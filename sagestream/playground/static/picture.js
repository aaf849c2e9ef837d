import { byId, post, SERVER_GONE } from "./shared.js";

const MAX_IMAGE_MB = 30;
const ENDINGS = {
  stop: "Finished.",
  length: "Cut short: the answer reached the token cap.",
  deadline: "Cut short: the answer reached the time limit.",
};

const stages = [...document.querySelectorAll("[data-stage]")];
let picture = null;
let asking = null;

function choose(file) {
  if (!file) return;
  if (file.size > MAX_IMAGE_MB * 1e6) return complain(`${file.name} is over ${MAX_IMAGE_MB} MB. Choose a smaller picture.`);
  asking?.abort();
  clear();
  picture = file;
  URL.revokeObjectURL(byId("preview").src);
  Object.assign(byId("preview"), { src: URL.createObjectURL(file), alt: file.name, hidden: false });
  byId("drop-hint").hidden = true;
}

function complain(message) {
  byId("picture-error").textContent = message;
}

function clear() {
  complain("");
  byId("ending").textContent = "";
  byId("stages").classList.remove("answered");
  for (const stage of stages) stage.querySelector("p").textContent = "";
}

function markWriting(name) {
  for (const stage of stages) stage.classList.toggle("writing", stage.dataset.stage === name);
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} could not be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

async function* jsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function ask(signal) {
  const response = await post("api/ask", { image: await base64(picture), question: byId("question").value }, signal);
  for await (const event of jsonLines(response)) {
    if (event.type === "error") throw new Error(event.error);
    if (event.type === "answer") return event;
    markWriting(event.stage);
    stages.find((stage) => stage.dataset.stage === event.stage)?.querySelector("p").append(event.text);
  }
  throw new Error(SERVER_GONE);
}

function setAsking(controller) {
  asking = controller;
  byId("ask").disabled = byId("ask").hidden = Boolean(controller);
  byId("abandon").hidden = !controller;
  markWriting(controller && "summary");
}

byId("inquiry").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!picture) return complain("Choose a picture first.");
  clear();
  setAsking(new AbortController());
  try {
    const answer = await ask(asking.signal);
    byId("stages").classList.add("answered");
    byId("ending").textContent = ENDINGS[answer.finish_reason] ?? "";
  } catch (error) {
    if (!asking.signal.aborted) complain(error.message);
  } finally {
    setAsking(null);
  }
});

byId("abandon").addEventListener("click", () => {
  asking.abort();
  byId("ending").textContent = "Stopped.";
});
byId("drop").addEventListener("click", () => byId("image-file").click());
byId("image-file").addEventListener("change", (event) => choose(event.target.files[0]));
for (const type of ["dragover", "dragleave", "drop"]) {
  byId("drop").addEventListener(type, (event) => {
    event.preventDefault();
    byId("drop").classList.toggle("hovered", type === "dragover");
    if (type === "drop") choose(event.dataTransfer.files[0]);
  });
}
addEventListener("paste", (event) => {
  if (location.hash === "#picture") choose(event.clipboardData.files[0]);
});
