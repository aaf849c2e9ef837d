// Sends a source's sound to the server, and passes what comes back to the transcript.
import { byId, SERVER_GONE } from "./shared.js";
import { microphone, recording } from "./sources.js";
import * as transcript from "./transcript.js";

const MAX_UNSENT_BYTES = 16e6;
const starters = ["record", "choose-audio", "play-sample", "language"].map(byId);

function show(status, { busy = true, live = false } = {}) {
  byId("status").textContent = status;
  byId("status").classList.toggle("live", live);
  for (const control of starters) control.disabled = busy;
  byId("record").hidden = live;
  byId("stop").hidden = !live;
  byId("copy").hidden = busy || !transcript.text();
}

function pcm16(samples) {
  return Int16Array.from(samples, (sample) => Math.max(-1, Math.min(1, sample)) * 32767);
}

/** Resolves when the last word has arrived. */
function stream(source) {
  const settings = new URLSearchParams({ sample_rate: source.sampleRate, language: byId("language").value });
  const socket = new WebSocket(`ws://${location.host}/api/listen?${settings}`);
  let sounding = true;

  function silence() {
    if (sounding) source.stop();
    sounding = false;
  }

  function endInput() {
    silence();
    socket.send("end");
    show("Finishing…");
  }

  return new Promise((resolve, reject) => {
    function send(samples) {
      if (socket.bufferedAmount > MAX_UNSENT_BYTES) reject(new Error("The endpoint has stopped taking audio."));
      socket.send(pcm16(samples));
      transcript.drawLevel(samples);
    }

    socket.onopen = () => {
      transcript.clear();
      source.start(send, endInput);
      byId("stop").onclick = endInput;
      show("Listening", { live: true });
    };
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.type === "error") return reject(new Error(event.error));
      if (event.type === "done") return resolve();
      if (sounding) show(event.type === "reconnecting" ? "Reconnecting…" : "Listening", { live: true });
      transcript.draw(event);
    };
    socket.onclose = () => reject(new Error(SERVER_GONE));
  }).finally(() => {
    silence();
    socket.close();
  });
}

async function caption(openSource) {
  let outcome = "Stopped";
  byId("captions-error").textContent = "";
  show("Starting…");
  try {
    await stream(await openSource());
    outcome = transcript.text() ? "Done" : "Done: no speech was heard";
  } catch (error) {
    byId("captions-error").textContent = error.message;
  }
  transcript.settle();
  show(outcome, { busy: false });
}

async function sample() {
  const response = await fetch("sample.flac").catch(() => Promise.reject(new Error(SERVER_GONE)));
  return recording(new File([await response.blob()], "the sample"));
}

byId("record").addEventListener("click", () => caption(microphone));
byId("play-sample").addEventListener("click", () => caption(sample));
byId("choose-audio").addEventListener("click", () => byId("audio-file").click());
byId("audio-file").addEventListener("change", ({ target }) => {
  const [file] = target.files;
  target.value = ""; // Otherwise choosing the same file again is not a change.
  if (file) caption(() => recording(file));
});
byId("copy").addEventListener("click", async () => {
  await navigator.clipboard.writeText(transcript.text());
  byId("status").textContent = "Copied";
});
transcript.drawLevel([]);
