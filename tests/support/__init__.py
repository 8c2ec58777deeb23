"""What tests need at collection time or in child processes, where no fixture can reach."""
