// Everyday types in zod 3 and zod 4, each with a value that it takes.
// `schemas` prints their JSON schemas. `check` reads replies to them, and prints those that zod itself rejects.
import { readFileSync } from "node:fs";
import { z as z3 } from "zod/v3";
import { z as z4 } from "zod/v4";
import { zodToJsonSchema } from "zod-to-json-schema";

const common = (z) => ({
  optional: [z.object({ a: z.boolean().optional(), b: z.array(z.boolean().optional()).max(2) }), { b: [true] }],
  nullish: [z.object({ a: z.string().max(3).nullish() }), { a: null }],
  default: [z.object({ a: z.number().int().default(3) }), { a: 4 }],
  strict: [z.object({ a: z.literal("a") }).strict(), { a: "a" }],
  range: [z.number().gt(0).lte(1), 0.5],
  multiple: [z.number().int().min(0).max(100).multipleOf(5), 35],
  email: [z.string().email(), "ada.l+x@example.co.uk"],
  url: [z.string().url(), "https://example.com/a?b=c"],
  uuid: [z.string().uuid(), "0b9f3c1e-2d7a-4c55-9e10-6f1a2b3c4d5e"],
  cuid2: [z.string().cuid2(), "tz4a98xxat96iws9zmbrgj3a"],
  ulid: [z.string().ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  base64: [z.string().base64(), "SGk="],
  date: [z.string().date(), "2024-02-29"],
  datetime: [z.string().datetime({ offset: true }), "2024-02-29T10:00:00Z"],
  regex: [z.string().regex(/^[a-z]{2}-\d+$/), "ab-12"],
  affixes: [z.string().startsWith("a").endsWith("z").max(6), "abz"],
  enum: [z.enum(["red", "blue"]), "red"],
  tuple: [z.tuple([z.string().max(2), z.boolean()]), ["a", true]],
  rest: [z.tuple([z.boolean()]).rest(z.null()), [true, null]],
  union: [z.union([z.string().max(2), z.boolean()]), true],
  tagged: [
    z.discriminatedUnion("k", [z.object({ k: z.literal("a") }), z.object({ k: z.literal("b"), n: z.boolean() })]),
    { k: "b", n: true },
  ],
  record: [z.record(z.string(), z.boolean()), { any: true }],
  "record of an enum": [z.record(z.enum(["red", "blue"]), z.boolean()), { red: true, blue: false }],
  "record of a pattern": [z.record(z.string().regex(/^k\d$/), z.boolean()), { k1: true }],
  "record of short keys": [z.record(z.string().min(1).max(3), z.boolean()), { abc: true }],
  "record of UUIDs": [z.record(z.string().uuid(), z.null()), { "0b9f3c1e-2d7a-4c55-9e10-6f1a2b3c4d5e": null }],
  intersection: [z.object({ a: z.boolean() }).and(z.object({ b: z.null() })), { a: true, b: null }],
  recursive: (() => {
    const node = z.object({ children: z.lazy(() => z.array(node).max(1)) });
    return [node, { children: [{ children: [] }] }];
  })(),
});

const only4 = {
  time: [z4.iso.time(), "10:00:00"],
  "local datetime": [z4.iso.datetime({ local: true }), "2024-02-29T10:00:00"],
  "UTC datetime": [z4.iso.datetime(), "2024-02-29T10:00:00Z"],
  duration: [z4.iso.duration(), "P1DT2H"],
  ipv4: [z4.ipv4(), "192.0.2.1"],
  ipv6: [z4.ipv6(), "2001:db8::1"],
  cidr: [z4.cidrv4(), "192.0.2.0/24"],
  "partial record": [z4.partialRecord(z4.enum(["red", "blue"]), z4.boolean()), { blue: true }],
  "template literal": [z4.templateLiteral([z4.number().int(), "px"]), "12px"],
};

const types = {};
for (const [name, [type, value]] of Object.entries(common(z3))) {
  const wrapped = z3.object({ value: type });
  types[`zod 3 ${name}`] = { wrapped, schema: zodToJsonSchema(wrapped), value: { value } };
}
for (const [name, [type, value]] of Object.entries({ ...common(z4), ...only4 })) {
  const wrapped = z4.object({ value: type });
  types[`zod 4 ${name}`] = { wrapped, schema: z4.toJSONSchema(wrapped), value: { value } };
}

const entries = Object.entries(types);
const output =
  process.argv[2] === "schemas"
    ? Object.fromEntries(entries.map(([name, { schema, value }]) => [name, [schema, value]]))
    : JSON.parse(readFileSync(0)).filter(([name, reply]) => !types[name].wrapped.safeParse(JSON.parse(reply)).success);
console.log(JSON.stringify(output));
