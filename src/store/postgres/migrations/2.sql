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
