import { defineConfig } from "vitest/config";

const project = (name, seconds, order) => ({
  test: {
    name,
    include: [`test/${name}/**/*.test.js`],
    testTimeout: seconds * 1000,
    hookTimeout: seconds * 1000,
    sequence: { groupOrder: order },
  },
});

export default defineConfig({
  test: {
    maxWorkers: 2,
    globalSetup: "test/rig/announce.js",
    projects: [project("unit", 60, 0), project("lab", 240, 1), project("guest", 900, 2)],
  },
});
