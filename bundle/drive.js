// Drives a server with the TypeScript SDK, which checks each reply against its tool's output schema.
// Usage: node drive.js stdio COMMAND [ARGUMENT...] | http URL | sse URL. Prints what it saw, as JSON.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [kind, target, ...args] = process.argv.slice(2);
const requestInit = { headers: { Authorization: `Bearer ${process.env.SPIKELINE_TOKEN}` } };
const transports = {
  stdio: () => new StdioClientTransport({ command: target, args, env: process.env }),
  http: () => new StreamableHTTPClientTransport(new URL("/mcp", target), { requestInit }),
  sse: () => new SSEClientTransport(new URL("/sse", target), { requestInit }),
};

const client = new Client({ name: "spikeline-check", version: "1" });
await client.connect(transports[kind]());
const call = (name, input) => client.callTool({ name, arguments: input });
const seen = {
  tools: (await client.listTools()).tools.map((tool) => tool.name),
  created: (await call("create_source", { name: kind, connector: "webhook" })).structuredContent,
  queried: (await call("query_timeline", {})).structuredContent,
  investigated: (await call("investigate_spike", {})).structuredContent,
  refused: (await call("manage_source", { action: "status", name: "absent" })).isError,
};
await client.close();
console.log(JSON.stringify(seen));
