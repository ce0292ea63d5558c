// HTTP requests to the server. URLs are relative, so that they include the access token.

const POLL_DELAY = 300; // the delay between two polls, in ms

// Returns the response, or throws an error that describes the cause.
export async function sendRequest(url, method = "GET", body = undefined) {
  const response = await fetch(url, { method, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server is not responding. Restart it, and open the URL that it prints.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export const requestJson = async (...request) => (await sendRequest(...request)).json();

export const waitForNextPoll = () => new Promise((resolve) => setTimeout(resolve, POLL_DELAY));

// Polls `url` until it returns a job's result. The response is null while the job runs.
export async function pollJobResult(url) {
  for (;;) {
    const jobResult = await requestJson(url);
    if (jobResult !== null) return jobResult;
    await waitForNextPoll();
  }
}

export const parseTags = (text) => [...new Set(text.split(",").map((tag) => tag.trim()).filter(Boolean))];
