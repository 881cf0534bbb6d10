// Generated from the C by scripts/layouts.js. Do not edit.
import * as c from "../../flow/struct.ts";

const prefix = c.struct({
  length: c.U32,
  address: c.ADDRESS,
});

const settings = c.struct({
  tunnel4: c.ADDRESS,
  tunnel6: c.ADDRESS,
  node4: c.ADDRESS,
  node6: c.ADDRESS,
  vni: c.U32,
  fragment_seconds: c.U32,
  pod_mtu: c.U32,
  uplink_mtu: c.U32,
  wire_reach: c.U32,
  overlay_port: c.PORT,
  wireguard_port: c.PORT,
  overlay_failsafe: c.BOOL,
  encrypts: c.BOOL,
  masquerades: c.BOOL,
  lends_tunnel_addresses: c.BOOL,
  linux_masquerades_anywhere: c.BOOL,
});

const pod = c.struct({
  link: c.U32,
  slot: c.U32,
  incarnation: c.U32,
  picoseconds_per_byte: c.array(c.U32, 2),
  burst_microseconds: c.array(c.U32, 2),
});

const source = c.struct({
  holder: c.U32,
  node: c.ADDRESS,
});

const peer = c.struct({
  path: c.U32,
  local: c.ADDRESS,
  remote: c.ADDRESS,
  link: c.U32,
  mtu: c.U16,
  mac: c.MAC,
});

const node = c.struct({
  tunnel: peer,
  forwards: c.U32,
});

const uplink = c.struct({
  source4: c.ADDRESS,
  source6: c.ADDRESS,
});

const frontend = c.struct({
  list: c.LIST_ID,
  count: c.U32,
  affinity_seconds: c.U32,
  only_elsewhere: c.U32,
});

const endpoint = c.struct({
  address: c.ADDRESS,
  port: c.PORT,
  protocol: c.U8,
  for_pods: c.BOOL,
});

const source_range = c.struct({
  length: c.U32,
  frontend: endpoint,
  client: c.ADDRESS,
});

const group_key = c.struct({
  list: c.LIST_ID,
  number: c.U32,
});

const backend = c.struct({
  address: c.ADDRESS,
  salt: c.U32,
  port: c.PORT,
  unused: c.U16,
});

const group = c.struct({
  count: c.U32,
  first_count: c.U32,
  bit: c.U32,
  halves: c.array(c.U32, 2),
  backends: c.array(backend, 16),
});

const rule = c.struct({
  from: c.ADDRESS,
  from_mask: c.ADDRESS,
  to: c.ADDRESS,
  to_mask: c.ADDRESS,
  first_port: c.U16,
  last_port: c.U16,
  version: c.U8,
  any_protocol: c.BOOL,
  protocol: c.U8,
  action: c.U8,
  scope: c.U32,
});

const policy = c.struct({
  count: c.U32,
  rules: c.array(rule, 1024),
});

const isolation = c.struct({
  admin: c.array(c.LIST_ID, 2),
  permits: c.array(c.LIST_ID, 2),
  baseline: c.array(c.LIST_ID, 2),
  otherwise: c.array(c.U8, 2),
  holds_answers: c.BOOL,
  unused: c.U8,
  epoch: c.U32,
});

const peer_key = c.struct({
  length: c.U32,
  table: c.LIST_ID,
  address: c.ADDRESS,
});

const port_key = c.struct({
  length: c.U32,
  table: c.LIST_ID,
  set: c.U32,
  unused: c.U8,
  protocol: c.U8,
  port: c.PORT,
});

const memif_key = c.struct({
  length: c.U32,
  pod: c.ADDRESS,
  unused: c.U8,
  protocol: c.U8,
  port: c.PORT,
});

const ends = c.struct({
  source: c.ADDRESS,
  destination: c.ADDRESS,
  source_port: c.PORT,
  destination_port: c.PORT,
});

const flow = c.struct({
  ticket: c.U32,
  generation: c.U32,
  seen: c.U32,
  protocol: c.U8,
  state: c.U8,
  flags: c.U8,
  zone: c.U8,
  way: c.array(c.U32, 2),
  ends: c.array(ends, 2),
  acknowledged: c.array(c.U32, 2),
  exit: c.array(c.U8, 2),
  epochs: c.U16,
  pods: c.U16,
  log_place: c.U16,
  via: c.ADDRESS,
});

const flow_shape = c.struct({
  seed: c.U64,
  records: c.U32,
  buckets: c.U32,
  generation: c.U32,
  unused: c.U32,
});

const account = c.struct({
  flows: c.U32,
  incarnation: c.U32,
  denied: c.array(c.U64, 2),
  shortages: c.array(c.U64, 3),
  full_at: c.array(c.U64, 2),
  logged: c.U64,
  held: c.U64,
  log_count: c.U64,
});

const tuple = c.struct({
  ends: ends,
  protocol: c.U8,
  zone: c.U8,
  unused: c.U16,
});

const drop_event = c.struct({
  tuple: tuple,
  link: c.U32,
  length: c.U32,
  reason: c.U32,
  origin: c.U32,
  server: c.ADDRESS,
  server_port: c.PORT,
  rule: c.U16,
});

const log_entry = c.struct({
  holder: c.U64,
  packets: c.array(c.U64, 2),
  bytes: c.array(c.U64, 2),
  number: c.U64,
  client: c.ADDRESS,
  destination: c.ADDRESS,
  server: c.ADDRESS,
  destination_port: c.PORT,
  server_port: c.PORT,
  protocol: c.U8,
  reason: c.U8,
  flags: c.U8,
  audited: c.U8,
  tier: c.U16,
  rule: c.U16,
  client_port: c.PORT,
  unused: c.U16,
  time: c.U32,
  padding: c.array(c.U32, 3),
});

const question = c.struct({
  tuple: tuple,
  backend: endpoint,
  reason: c.U32,
  audited: c.U32,
  to: ends,
  exit: c.U8,
  flags: c.U8,
  unused: c.U16,
});

const port_id = c.struct({
  link: c.U32,
  vlan: c.U32,
});

const network = c.struct({
  places: c.U32,
  spans_nodes: c.U32,
});

const member_key = c.struct({
  network: c.U32,
  place: c.U32,
});

const network_port = c.struct({
  network: c.U32,
  mac: c.MAC,
  is_router: c.BOOL,
  unused: c.U8,
});

const station_key = c.struct({
  network: c.U32,
  mac: c.MAC,
  unused: c.U16,
});

const station_address = c.struct({
  station: station_key,
  address: c.ADDRESS,
});

export const LAYOUTS = {
  prefix,
  settings,
  pod,
  source,
  peer,
  node,
  uplink,
  frontend,
  endpoint,
  source_range,
  group_key,
  backend,
  group,
  rule,
  policy,
  isolation,
  peer_key,
  port_key,
  memif_key,
  ends,
  flow,
  flow_shape,
  account,
  tuple,
  drop_event,
  log_entry,
  question,
  port_id,
  network,
  member_key,
  network_port,
  station_key,
  station_address,
};

export const DROP_REASON = {
  KEEP: 0,
  DROP_TRUNCATED: 1,
  DROP_MALFORMED: 2,
  DROP_BAD_CHECKSUM: 3,
  DROP_TOO_MANY_HEADERS: 4,
  DROP_NOT_IP: 5,
  DROP_SPOOFED_SOURCE: 6,
  DROP_POD_TO_OVERLAY_PORT: 7,
  DROP_UNKNOWN_NODE: 8,
  DROP_WRONG_VNI: 9,
  DROP_NO_PEER: 10,
  DROP_TUNNEL_MULTICAST: 11,
  DROP_TTL_EXCEEDED: 12,
  DROP_TOO_BIG: 13,
  DROP_POLICY_DENY: 14,
  DROP_POLICY_REJECT: 15,
  DROP_FRAGMENT_TOO_SHORT: 16,
  DROP_FRAGMENT_DUPLICATE: 17,
  DROP_FRAGMENT_OVERLAP: 18,
  DROP_FRAGMENT_TOO_LARGE: 19,
  DROP_FRAGMENT_TABLE_FULL: 20,
  DROP_FRAGMENT_TIMEOUT: 21,
  DROP_ICMP_RATE_LIMIT: 22,
  DROP_KERNEL_REFUSED: 23,
  DROP_NO_BACKEND: 24,
  DROP_NO_SOURCE_PORT: 25,
  DROP_TRANSLATION_TABLE_FULL: 26,
  DROP_NO_TRANSLATION: 27,
  DROP_NO_LOCAL_BACKEND: 28,
  DROP_SOURCE_RANGE: 29,
  DROP_NETWORK_POLICY_INGRESS: 30,
  DROP_NETWORK_POLICY_EGRESS: 31,
  DROP_NO_PATH: 32,
  DROP_NOT_ENCRYPTED: 33,
  DROP_FLOW_CONFLICT: 34,
  DROP_BANDWIDTH_LIMIT: 35,
  DROP_NETWORK_FILTERED: 36,
  DROP_REASONS: 37,
} as const;

export const ORIGIN = {
  FROM_POD: 0,
  FROM_TUNNEL: 1,
  FROM_UPLINK: 2,
  FROM_HOST: 3,
} as const;

export const FLOW_STATE = {
  OPENING: 0,
  ANSWERED: 1,
  ESTABLISHED: 2,
  FINISHED_BY_CLIENT: 3,
  FINISHED_BY_SERVER: 4,
  RESET_BY_CLIENT: 5,
  RESET_BY_SERVER: 6,
  CLOSED: 7,
} as const;

export const OPENER = {
  BY_POD: 0,
  BY_NETWORK: 1,
  BY_HOST_ROUTING: 2,
  BY_NODE: 3,
} as const;

export const FLOW_FLAG = {
  FLOW_OPENER: 3,
  FLOW_TRANSLATED: 4,
  FLOW_TO_BACKEND: 8,
  FLOW_MASQUERADED: 16,
  FLOW_DIRECT: 32,
  FLOW_PICKED_UP: 64,
  FLOW_WATCHED: 128,
} as const;

export const EXIT = {
  EXIT_ROUTE: 0,
  EXIT_POD: 1,
  EXIT_HOST: 2,
  EXIT_PEER: 3,
  EXIT_FORWARD: 4,
  EXIT_VACANT: 5,
} as const;

export const OWNER = {
  EVERYONE: 0,
  OWNER_OUTSIDE: 1,
  OWNER_PEERS: 2,
  OWNER_HOST: 3,
  FIRST_POD_OWNER: 4,
} as const;

export const SHORTAGE = {
  SHORT_OF_FLOWS: 0,
  SHORT_OF_PORTS: 1,
  SHORT_OF_FRAGMENTS: 2,
  SHORTAGES: 3,
} as const;

export const TICKET_STATUS = {
  TICKET_FREE: 0,
  TICKET_TAKEN: 1,
  TICKET_LIVE: 2,
} as const;

export const RULING = {
  RULING_NONE: 0,
  RULING_ALLOW: 1,
  RULING_DENY: 2,
  RULING_AUDIT: 3,
} as const;

export const TIER = {
  TIER_NONE: 0,
  TIER_NODE: 1,
  TIER_EGRESS: 2,
  TIER_INGRESS: 3,
  TIERS: 4,
} as const;

export const PEER_PATH = {
  PATH_NONE: 0,
  PATH_VXLAN: 1,
  PATH_DIRECT: 2,
  PATH_WIREGUARD: 3,
  PATH_WIREGUARD_TO_HOST: 4,
} as const;

export const TABLE_LAYOUT = 3;
export const GROUP_SIZE = 16;
export const BUCKET_SIZE = 16;
export const OWNERS = 1024;
export const ACCOUNTS_AT = 4096;
export const LOG_AT = 2322432;
export const LOG_ENTRIES = 32768;
export const FLOWS_AT = 6516736;
export const HANDSHAKE_SECONDS = 45;
export const TCP_SECONDS = 432000;
export const HALF_CLOSED_SECONDS = 3600;
export const BRIEF_SECONDS = 30;
export const STREAM_SECONDS = 210;
