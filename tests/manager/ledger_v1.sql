-- A ledger as version 1 wrote it. Never edit it: later releases must go on opening it.
BEGIN TRANSACTION;
CREATE TABLE allocations (id TEXT PRIMARY KEY, data TEXT NOT NULL);
INSERT INTO "allocations" VALUES('b71da319-5f28-4156-ab5c-8142bdbcb6c4','{"id":"b71da319-5f28-4156-ab5c-8142bdbcb6c4","provider":"colab","name":"default","hardware":{"accelerator":"L4","high_mem":false},"store":"drive","state":"released","requested_at":1798185504.971762,"endpoint":"gpu-l4-s-32315e05af53","hourly_rate":1.5,"projects":["default"],"clients":{"ad3b346b18bd43afa73b574542e7d09e":{"pid":31794,"started":7393.420000076294}},"owner":"4c1029697ee35871","was_ready":true,"fate":""}');
CREATE TABLE checkpoints (
    store TEXT, project TEXT, snapshot TEXT, data TEXT NOT NULL,
    PRIMARY KEY (store, project, snapshot)
);
INSERT INTO "checkpoints" VALUES('drive','default','83cefaea6d6839eb','{"snapshot":"83cefaea6d6839eb","project":"default","parent":null,"sequence":1,"created_at":1798185516.3801744,"kind":"final","message":"job a25eac36dc completed","writer":"9d263003","files":2,"size":10,"stale":[],"left_out":[],"durability":"drive_flush_confirmed"}');
CREATE TABLE jobs (id TEXT PRIMARY KEY, data TEXT NOT NULL);
INSERT INTO "jobs" VALUES('a25eac36dc','{"id":"a25eac36dc","provider":"colab","runtime":"default","project":"default","kind":"script","label":"train.py","client":"ad3b346b18bd43afa73b574542e7d09e","stop_after":false,"request_id":null,"owner":{"pid":31794,"started":7393.420000076294},"created_at":1798185504.1506152,"allocation":"b71da319-5f28-4156-ab5c-8142bdbcb6c4","submitted":true,"status":"completed","exit_code":0,"detail":"","checkpoint":{"snapshot":"83cefaea6d6839eb","project":"default","parent":null,"sequence":1,"created_at":1798185516.3801744,"kind":"final","message":"job a25eac36dc completed","writer":"9d263003","files":2,"size":10,"stale":[],"left_out":[],"durability":"drive_flush_confirmed"},"shown":2}');
CREATE INDEX allocations_by_state ON allocations (json_extract(data, '$.state'));
COMMIT;
PRAGMA user_version = 1;
