-- A payload of version 1 holds a whole message. After this script, xdelay splits each payload into
-- an envelope and a body. PostgreSQL keeps a body of more than about 2 kB outside its row, and an
-- update of other columns neither reads nor copies it.
ALTER TABLE xdelay.messages RENAME payload TO body;
ALTER TABLE xdelay.messages ADD envelope bytea NOT NULL DEFAULT '';
ALTER TABLE xdelay.messages ALTER envelope DROP DEFAULT, ALTER envelope SET STORAGE EXTERNAL;

-- An id is unique for each target and routing key. Only the message that holds the id has a
-- routing key here, so a superseded one has none. xdelay fills the column from the payloads.
ALTER TABLE xdelay.messages ADD routing_key bytea;
DROP INDEX xdelay.messages_by_id;
CREATE UNIQUE INDEX messages_by_id ON xdelay.messages (target, id, routing_key)
    WHERE routing_key IS NOT NULL;

-- An instance of version 1 would take one routing key's message for another's. With this name
-- gone, each of its statements on messages fails, and it stops when it connects again.
ALTER TABLE xdelay.messages RENAME id TO delay_id;

-- A table that a publication covers takes no update unless it has a key.
ALTER TABLE xdelay.store ADD PRIMARY KEY (id);

-- Each reader of a vhost's queues has a row, with the highest delivery tag whose ack the broker is
-- known to have processed. Version 1 has these counters among the settings, as kind 3.
CREATE TABLE xdelay.ack_counters (
    vhost bytea,
    origin bigint,
    tag bigint NOT NULL,
    PRIMARY KEY (vhost, origin)
) WITH (fillfactor = 30);
INSERT INTO xdelay.ack_counters
SELECT vhost, ('x' || convert_from(exchange, 'UTF8'))::bit(64)::bigint,
    ('x' || encode(value, 'hex'))::bit(64)::bigint
FROM xdelay.settings WHERE kind = decode('03', 'hex') AND value IS NOT NULL;
DELETE FROM xdelay.settings WHERE kind = decode('03', 'hex');
