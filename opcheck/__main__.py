from opcheck.core.collector import gc_frozen

with gc_frozen():
    from opcheck.cli import main

if __name__ == "__main__":
    main()
