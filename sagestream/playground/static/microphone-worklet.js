// Hands the microphone's samples to the page, a tenth of a second at a time.
registerProcessor("chunks", class extends AudioWorkletProcessor {
  chunk = new Float32Array(Math.round(sampleRate / 10));
  filled = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.chunk[this.filled++] = sample;
      if (this.filled === this.chunk.length) {
        this.port.postMessage(this.chunk);
        this.filled = 0;
      }
    }
    return true;
  }
});
