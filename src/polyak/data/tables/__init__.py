"""Tables with named columns: recognising what each holds, and encoding it as rows of numbers."""
