//! Opening tables of format 1. It differs in the wheel alone, where a slot was one value, and one
//! more level cut a millisecond by sequence.

use redb::{
    Database, ReadableDatabase, ReadableTable, TableDefinition, TableError, WriteTransaction,
};

use super::Fault;
use super::seal::unseal;
use super::slot::{self, LAST_LEVEL, Slot};
use super::tables::WHEEL;

/// By owner, level and prefix.
const SLOTS: TableDefinition<&[u8; 25], &[u8]> = TableDefinition::new("wheel");

pub fn is_needed(database: &Database) -> Result<bool, Fault> {
    match database.begin_read()?.open_table(SLOTS) {
        Err(TableError::TableDoesNotExist(_)) => Ok(false),
        slots => Ok(slots.map(|_| true)?),
    }
}

/// Finds damage while the store can still be left as it is.
pub fn check(database: &Database) -> Result<(), Fault> {
    for pair in database.begin_read()?.open_table(SLOTS)?.range_owned(..)? {
        let (key, value) = pair?;
        unseal(key.value(), value.value())?;
    }
    Ok(())
}

/// Every entry stays in its slot. Those of the extra level join their millisecond's.
pub fn rewrite(transaction: &WriteTransaction) -> Result<(), Fault> {
    let slots = transaction.open_table(SLOTS)?;
    let mut runs = transaction.open_table(WHEEL)?;
    for pair in slots.range(..)? {
        let (key, value) = pair?;
        let entries = slot::unpack(key.value(), value.value())?;
        let &[a, b, c, d, e, f, g, h, level, ..] = key.value();
        let owner = u64::from_be_bytes([a, b, c, d, e, f, g, h]);
        if let Some(first) = entries.first() {
            let slot = Slot::of(owner, level.min(LAST_LEVEL), first.time);
            slot.put(&mut runs, None, 0, entries)?;
        }
    }
    Ok(transaction.delete_table(slots).map(drop)?)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::super::wheel::Entry;
    use super::super::wheel::tests::Checked;
    use super::*;

    #[test]
    fn a_wheel_with_slots_on_every_level_is_whole_and_goes_on_working() {
        let mut wheel = Checked::new(1, 0);
        let transaction = wheel.database.begin_write().unwrap();
        let mut slots = transaction.open_table(SLOTS).unwrap();
        // The deeper a level, the older its entries.
        for level in (0..=8u8).rev() {
            let prefix = |it: &&Entry| match level {
                8 => (u128::from(it.time) << 64 | u128::from(it.sequence)) >> 9,
                _ => (it.time >> (5 * (7 - level))).into(),
            };
            for (prefix, entries) in &wheel.draw(1400, 2).iter().chunk_by(prefix) {
                let mut key = [level; 25];
                key[..8].copy_from_slice(&wheel.owner.to_be_bytes());
                key[9..].copy_from_slice(&prefix.to_be_bytes());
                slots.insert(&key, &*slot::pack(&key, entries)).unwrap();
            }
        }
        drop(slots);
        rewrite(&transaction).unwrap();
        transaction.commit().unwrap();
        assert!(!is_needed(&wheel.database).unwrap());
        wheel.compare();
        wheel.churn();
    }
}
