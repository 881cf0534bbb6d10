/**
 * Several tests leave their client's node to the scheduler, and their outcome turns on it: a host that dials its own
 * NodePort fails where another host succeeds. So that the list of failures can be exact, such clients go to the first
 * node, which is the one that the tests dial. That is the harder case.
 */
const GROUP = "admissionregistration.k8s.io/v1beta1";

export const PLACEMENT_FLAGS = { "feature-gates": "MutatingAdmissionPolicy=true", "runtime-config": `${GROUP}=true` };

const IS_CLIENT = `(has(object.spec.hostNetwork) && object.spec.hostNetwork) ||
  (has(object.metadata.generateName) && object.metadata.generateName == "execpod-affinity")`;
const IS_FREE = "!has(object.spec.nodeName) && !has(object.spec.nodeSelector) && !has(object.spec.affinity)";

function placementObjects(node) {
  const metadata = { name: "place-clients" };
  const expression = `[JSONPatch{op: "add", path: "/spec/nodeSelector", value: {"kubernetes.io/hostname": "${node}"}}]`;
  const spec = {
    matchConstraints: {
      resourceRules: [{ apiGroups: [""], apiVersions: ["v1"], operations: ["CREATE"], resources: ["pods"] }],
    },
    matchConditions: [{ name: "free-client", expression: `(${IS_CLIENT}) && ${IS_FREE}` }],
    reinvocationPolicy: "Never",
    mutations: [{ patchType: "JSONPatch", jsonPatch: { expression } }],
  };
  return [
    { apiVersion: GROUP, kind: "MutatingAdmissionPolicy", metadata, spec },
    { apiVersion: GROUP, kind: "MutatingAdmissionPolicyBinding", metadata, spec: { policyName: metadata.name } },
  ];
}

/** Returns once the API server applies the rule. */
export async function placeClients(cluster) {
  const [{ name }] = cluster.nodes;
  await cluster.api.apply(...placementObjects(name));
  const trial = ["run", "trial", "--image=none", "--dry-run=server", '--overrides={"spec":{"hostNetwork":true}}'];
  await cluster.eventually(async () => {
    const { spec } = JSON.parse(await cluster.kubectl(...trial, "--output=json"));
    if (!spec.nodeSelector) throw new Error("the API server does not place the tests' clients");
  }, 30);
}
