export const SERVER_GONE = "The playground's server does not answer. Start `sagestream playground` again.";

export const byId = (id) => document.getElementById(id);

/** Returns the response, or throws an Error with the server's own message. */
export async function post(path, body, signal) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal };
  const response = await fetch(path, request).catch((error) => {
    throw signal?.aborted ? error : new Error(SERVER_GONE);
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error ?? `The playground's server answered ${response.status}.`);
}
